"""The hand-tuned decoder as a list of blocks: each one's parameters, their slices on a tensor rank, and its cost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple, Self

from meshwright.cluster.hardware import DeviceType
from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.models.llama.memory import LayerTensors
from meshwright.models.llama.rope import Rope
from meshwright.models.vocabulary import (
    StreamTensors,
    embedding_cost,
    embedding_memory,
    head_cost,
    head_memory,
    loss_traffic,
    stream_traffic,
    vocabulary_slice,
)
from meshwright.spec.block import AttentionCost, BlockCost, BlockMemory, BlockSpec, LinearCost, Pointwise
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, Param, ReplicaGroup, even_share
from meshwright.spec.partition import width_share
from meshwright.spec.tuning import Adapter, Tuning
from meshwright.spec.workload import Workload

if TYPE_CHECKING:
    from meshwright.parallel.block import Block, Head, Rank
    from meshwright.parallel.bucket import Reader

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"
MLP_NORM = "post_attention_layernorm.weight"
HEAD_NORMS = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")


@dataclass(frozen=True)
class Llama(ModelSpec):
    """Pre-norm layers of attention with rotary positions and a gated MLP. Its look-alikes differ by these fields."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocab: int
    tied_embedding: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    max_positions: int = 2048
    sliding_window: int | None = None
    full_attention_layers: frozenset[int] = frozenset()
    """Those that have no window, although there is one."""
    unobeyed_window: int | None = None
    """One that the config names although transformers gives this family none. No sequence may be longer."""
    padding_id: int | None = None
    init_std: float = 0.02
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float | None = None
    """Of the scores, in place of one over the root of `head_dim`."""
    logits_multiplier: float = 1.0
    tuning: Tuning = Tuning()  # noqa: RUF009

    mlp_inputs = ("gate_proj", "up_proj")

    @cached_property
    def plain_blocks(self) -> tuple[BlockSpec, ...]:
        return (EmbeddingSpec(self), *map(self.layer, range(self.layers)), HeadSpec(self))

    def layer(self, number: int) -> "LayerSpec":
        return LayerSpec(self, None if number in self.full_attention_layers else self.sliding_window)

    def adaptable(self, block: int) -> tuple[Adapter, ...]:
        if not 1 <= block <= self.layers:
            return (Adapter("lm_head", (OUTPUT,)),) if block and not self.tied_embedding else ()
        return self.layer(block - 1).adaptable()

    def fused_columns(self, branch: str) -> str | None:
        """The module of transformers that holds all of that branch's column-parallel matrices, if there is one."""
        return None

    @cached_property
    def _hash(self) -> int:
        return hash((self.layers, self.hidden, self.heads, self.kv_heads, self.mlp_width, self.vocab))

    def __hash__(self) -> int:
        """The planner looks a model up some million times."""
        return self._hash

    def prefix(self, block: int) -> str:
        return f"model.layers.{block - 1}." if 1 <= block <= self.layers else ""

    def refusal(self, layout: Layout) -> str | None:
        most, what = min((self.heads, "heads"), (self.mlp_width, "MLP columns"), (self.vocab, "tokens"))
        if layout.tp > most:
            return f"layout.tp={layout.tp} exceeds the model's {most} {what}. Use tp={most} or less."
        return None

    def check_settings(self, config: RunConfig, seq_len: int) -> None:
        if seq_len > (self.unobeyed_window or seq_len):
            raise InputError(
                f"{config.model.source} has sliding_window={self.unobeyed_window}, which transformers ignores for this "
                f"model_type. Use data.seq_len={self.unobeyed_window} or less, or set model_type to mistral."
            )

    def random_weights(self, seed: int) -> "Reader":
        from meshwright.models.random_init import NormalWeights

        return NormalWeights(self.shapes, self.init_std, seed)

    def first_layers(self, count: int) -> Self:
        return replace(self, layers=count)

    def kv_holders(self, tp: int, tp_index: int) -> range:
        return head_share(self, tp, tp_index).kv_holders

    @property
    def aliases(self) -> Mapping[str, str]:
        return {OUTPUT: EMBEDDING} if self.tied_embedding else {}


class HeadShare(NamedTuple):
    heads: range
    kv_heads: range
    kv_holders: range
    """The tensor ranks that hold these same KV heads."""


def head_share(model: Llama, tp: int, index: int) -> HeadShare:
    """Whole KV groups while there are enough; beyond that, a copy of one KV head and some of its query heads."""
    group = model.heads // model.kv_heads
    if tp <= model.kv_heads:
        kv_heads = even_share(model.kv_heads, tp, index)
        return HeadShare(range(kv_heads.start * group, kv_heads.stop * group), kv_heads, range(index, index + 1))
    kv_head = next(head for head in range(model.kv_heads) if index in even_share(tp, model.kv_heads, head))
    holders = even_share(tp, model.kv_heads, kv_head)
    heads = even_share(group, len(holders), index - holders.start)
    first = kv_head * group
    return HeadShare(range(first + heads.start, first + heads.stop), range(kv_head, kv_head + 1), holders)


class Matrix(NamedTuple):
    """A linear layer between the residual stream and `width` channels, of which a tensor rank has its `share`."""

    name: str
    width: int
    share: range
    has_bias: bool
    replicated_over: ReplicaGroup | None = None

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"


class BranchSpec(NamedTuple):
    """x + row(mix(column(norm(x)))), where the column-parallel matrices are multiplied as one."""

    name: str
    norm: str
    columns: tuple[Matrix, ...]
    row: Matrix
    mixer_norms: tuple[str, ...] = ()

    @property
    def channels(self) -> int:
        return sum(len(matrix.share) for matrix in self.columns)

    @property
    def column_weights(self) -> tuple[str, ...]:
        return tuple(matrix.weight for matrix in self.columns)


@dataclass(frozen=True)
class LayerSpec:
    model: Llama
    window: int | None

    def branches(self, tp: int, tp_index: int) -> tuple[BranchSpec, ...]:
        """The one statement of a layer's matrices. Its parameters, cost, memory and code all follow it."""
        return self.attention(tp, tp_index), self.mlp("mlp", self.model.mlp_width, tp, tp_index)

    def attention(self, tp: int, tp_index: int) -> BranchSpec:
        model, (heads, kv_heads, kv_holders) = self.model, head_share(self.model, tp, tp_index)

        def of_heads(name: str, count: int, own: range, has_bias: bool, group: ReplicaGroup | None = None) -> Matrix:
            share = range(own.start * model.head_dim, own.stop * model.head_dim)
            return Matrix(f"self_attn.{name}", count * model.head_dim, share, has_bias, group)

        kv = model.kv_heads, kv_heads, model.qkv_bias
        kv_group: ReplicaGroup | None = "kv" if len(kv_holders) > 1 else None
        q = of_heads("q_proj", model.heads, heads, model.qkv_bias)
        qkv = q, of_heads("k_proj", *kv, kv_group), of_heads("v_proj", *kv, kv_group)
        out = of_heads("o_proj", model.heads, heads, model.out_bias)
        return BranchSpec("self_attn", "input_layernorm.weight", qkv, out, HEAD_NORMS * model.qk_norm)

    def mlp(self, module: str, width: int, tp: int, tp_index: int) -> BranchSpec:
        def matrix(name: str) -> Matrix:
            return Matrix(f"{module}.{name}", width, width_share(width, tp, tp_index), self.model.mlp_bias)

        return BranchSpec("mlp", MLP_NORM, (*map(matrix, self.model.mlp_inputs),), matrix("down_proj"))

    def params(self, tp: int, tp_index: int) -> list[Param]:
        return [param for branch in self.branches(tp, tp_index) for param in self._params_of(branch, tp)]

    def adaptable(self) -> tuple[Adapter, ...]:
        adapters = []
        for branch in self.branches(1, 0):
            if fused := self.model.fused_columns(branch.name):
                adapters.append(Adapter(fused, branch.column_weights))
            apart = (branch.row,) if fused else (*branch.columns, branch.row)
            adapters += [Adapter(matrix.name, (matrix.weight,)) for matrix in apart]
        return tuple(adapters)

    def _params_of(self, branch: BranchSpec, tp: int) -> Iterator[Param]:
        hidden = self.model.hidden
        yield Param.replicated(branch.norm, (hidden,), tp)
        for name, width, share, has_bias, group in branch.columns:
            yield Param(f"{name}.weight", (width, hidden), Box(share, range(hidden)), group)
            if has_bias:
                yield Param(f"{name}.bias", (width,), Box(share, range(1)), group)
        yield from (Param.replicated(name, (self.model.head_dim,), tp) for name in branch.mixer_norms)
        name, width, share, has_bias, _ = branch.row
        yield Param(f"{name}.weight", (hidden, width), Box(range(hidden), share))
        if has_bias:
            yield Param.replicated(f"{name}.bias", (hidden,), tp)

    @lru_cache(maxsize=4096)  # noqa: B019
    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        model, (attention, *mlps) = self.model, self.branches(tp, tp_index)
        hidden, linears = model.hidden, []
        for branch in (attention, *mlps):
            linears.append(LinearCost(hidden, branch.channels, "column", weights=branch.column_weights))
            linears.append(LinearCost(len(branch.row.share), hidden, "row", weights=(branch.row.weight,)))
        heads, kv_heads, _ = head_share(model, tp, tp_index)
        # Beside the two norms with their residual sums, there are the rotation and the activation.
        rotation, projected = 2 * attention.channels, sum(mlp.channels for mlp in mlps)
        activation = projected + sum(len(mlp.row.share) for mlp in mlps)
        return BlockCost(
            tuple(linears),
            (AttentionCost(len(heads), len(kv_heads), model.head_dim, self.window),),
            forward=Pointwise(9 * hidden, rotation + activation, 5),
            backward=Pointwise(12 * hidden, rotation + activation + projected, 8),
            selective=Pointwise(4 * hidden, activation, 3),
        )

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        cost = self.cost(workload.seq_len, layout.tp, tp_index)
        return LayerTensors(workload, layout, device_type, cost, self.model.qk_norm).memory()

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        """Each branch gathers and sums once in each direction, and gathers its input again for the wgrad."""
        redone, deferred = layout.recompute == "full", layout.schedule == "zero-bubble"
        return stream_traffic(workload, layout, sums=4 + redone, gathers=6 + 2 * redone + 2 * deferred)

    def build(self, rank: "Rank", index: int) -> "Block":
        from meshwright.models.llama.blocks import build_layer

        return build_layer(self, rank, index)


@dataclass(frozen=True)
class EmbeddingSpec:
    model: Llama

    def params(self, tp: int, tp_index: int) -> list[Param]:
        return [vocabulary_slice(EMBEDDING, (self.model.vocab, self.model.hidden), tp, tp_index)]

    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        return embedding_cost(self.model.hidden)

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        return embedding_memory(StreamTensors(workload, layout, device_type))

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        return stream_traffic(workload, layout, sums=1, gathers=1)

    def build(self, rank: "Rank", index: int) -> "Block":
        from meshwright.models.llama.blocks import build_embedding

        return build_embedding(self.model, rank)


@dataclass(frozen=True)
class HeadSpec:
    """The final norm, the output layer and the loss."""

    model: Llama

    def params(self, tp: int, tp_index: int) -> list[Param]:
        model = self.model
        table = vocabulary_slice(model.aliases.get(OUTPUT, OUTPUT), (model.vocab, model.hidden), tp, tp_index)
        return [Param.replicated(FINAL_NORM, (model.hidden,), tp), table]

    def cost(self, seq_len: int, tp: int, tp_index: int) -> BlockCost:
        return head_cost(self.model.aliases.get(OUTPUT, OUTPUT), (self.model.vocab, self.model.hidden), tp, tp_index)

    def memory(self, workload: Workload, layout: Layout, tp_index: int, device_type: DeviceType) -> BlockMemory:
        return head_memory(
            StreamTensors(workload, layout, device_type), self.cost(workload.seq_len, layout.tp, tp_index)
        )

    def tensor_traffic(self, workload: Workload, layout: Layout) -> dict[str, int]:
        traffic = stream_traffic(workload, layout, sums=1, gathers=1)
        return traffic | {"all_gather": traffic["all_gather"] + loss_traffic(workload, layout)}

    def build(self, rank: "Rank", index: int) -> "Head":
        from meshwright.models.llama.blocks import build_head

        return build_head(self, rank)
