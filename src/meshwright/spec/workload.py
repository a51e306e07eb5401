"""What is to be trained, and one rank's share of it under a layout."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from meshwright.config.settings import Precision
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.partition import even_share, head_share, stage_blocks, width_share


@dataclass(frozen=True)
class Traits:
    """How a trainer and its model work. The defaults are Meshwright's; the others let published runs be priced."""

    gated_mlp: bool = True
    """Else it has two matrices."""
    fused_attention: bool = True
    """Else the scores are written to memory, all of them, and selective recomputation means redoing those."""
    chunked_loss: bool = True
    """Else a micro-batch's logits exist whole."""
    overlaps_tensor_traffic: bool = False
    """Whether a matrix product runs beside the gather that feeds it and the scatter that it feeds."""
    overlaps_tensor_gradients: bool = True
    """Whether an input gradient is summed over the tensor group behind the weight gradient's product."""
    overlaps_data_traffic: bool = True
    """Else gradients are reduced after the last backward pass, and weights gathered before the first forward pass."""
    overlaps_pipeline_traffic: bool = True
    """Else a rank waits for each of its transfers."""
    fused_pointwise: bool = True
    """Else norms, rotations, activations and the loss are a kernel for each arithmetic operation, as on a CPU."""
    fp32_gradients: bool = True
    """Else they travel in the precision of the weights."""
    balanced_stages: bool = True
    """Else the layers are dealt out evenly, and the last stage has the output layer on top of its share."""
    recomputes_last_product: bool = False
    """Whether full recomputation redoes a layer's last matrix product too, although nothing reads its result."""
    selective_products: bool = False
    """Whether selective recomputation also redoes every other matrix product."""
    autograd: bool = False
    """Whether kernels are launched through modules and autograd, which takes the host longer."""
    splits_backward: bool = False
    """Whether another trainer's zero-bubble schedule runs. Meshwright's own is `Layout.schedule`."""
    one_pass_update: bool = False
    """As `train.one_pass_update`."""
    cuda_graphs: bool = False
    """As `train.cuda_graphs`: the host launches a micro-batch at once."""


@dataclass(frozen=True)
class Workload:
    model: ModelSpec
    seq_len: int
    global_batch: int
    precision: Precision = "bf16"
    dropout: bool = False
    traits: Traits = Traits()

    @property
    def item_bytes(self) -> int:
        """Of activations and working weights."""
        return 4 if self.precision == "fp32" else 2

    @property
    def tokens_per_step(self) -> int:
        return self.seq_len * self.global_batch


class Widths(NamedTuple):
    """One tensor rank's slice of a layer and of the vocabulary."""

    heads: int
    kv_heads: int
    mlp: int
    vocab: int


@lru_cache(maxsize=1024)
def widths(model: ModelSpec, tp: int, index: int) -> Widths:
    heads, kv_heads, _ = head_share(model, tp, index)
    mlp, vocab = (len(width_share(size, tp, index)) for size in (model.mlp_width, model.vocab))
    return Widths(len(heads), len(kv_heads), mlp, vocab)


@lru_cache(maxsize=1024)
def widest(model: ModelSpec, tp: int) -> Widths:
    """The largest share of each, which is what the group waits for."""
    return Widths(*map(max, zip(*(widths(model, tp, index) for index in range(tp)), strict=True)))


@lru_cache(maxsize=1024)
def stage_layers(model: ModelSpec, seq_len: int, stages: int) -> tuple[int, ...]:
    """The layers in each stage. The first stage also has the embedding, and the last the output layer."""
    blocks = stage_blocks(model, seq_len, stages)
    return tuple(len(stage) - (0 in stage) - (model.layers + 1 in stage) for stage in blocks)


@lru_cache(maxsize=1024)
def layers_by_stage(workload: Workload, stages: int) -> tuple[int, ...]:
    """As the workload's trainer would cut them."""
    if workload.traits.balanced_stages:
        return stage_layers(workload.model, workload.seq_len, stages)
    # The ends are the first to go short, because they have the embedding and the output layer.
    shares = [len(even_share(workload.model.layers, stages, stage)) for stage in range(stages)]
    return (shares[-1], *shares[:-1])


def micro_batch_tokens(workload: Workload, layout: Layout) -> int:
    """The rows of a rank's matrix products."""
    return layout.micro_batch * workload.seq_len // layout.cp


def stream_rows(workload: Workload, layout: Layout) -> int:
    """The rows of a rank's residual stream."""
    tokens = micro_batch_tokens(workload, layout)
    if layout.tp == 1 or not layout.sequence_parallel:
        return tokens
    return -(-tokens // (layout.tp * layout.tp_chunks)) * layout.tp_chunks
