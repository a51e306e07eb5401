"""The two ends of any model whose vocabulary is split over the tensor group: their table, cost, traffic and memory."""

from meshwright.cluster.hardware import DeviceType
from meshwright.spec.block import VOCAB_ALIGNMENT, BlockCost, BlockMemory, LinearCost, Pointwise
from meshwright.spec.layout import Layout
from meshwright.spec.params import Box, Param
from meshwright.spec.partition import LOSS_CHUNK_TOKENS, width_share
from meshwright.spec.workload import Workload, micro_batch_tokens, stream_bytes, stream_rows

FP32 = 4


def vocabulary_slice(name: str, shape: tuple[int, ...], tp: int, tp_index: int) -> Param:
    """Of a table with a row for each token, or of its bias."""
    ids = width_share(shape[0], tp, tp_index)
    if len(shape) == 1:
        return Param(name, shape, Box(ids, range(1)))
    return Param(name, shape, Box(ids, range(shape[1])), row_alignment=VOCAB_ALIGNMENT)


def embedding_cost(hidden: int) -> BlockCost:
    return BlockCost(forward=Pointwise(0, 4 * hidden, 4), backward=Pointwise(0, 10 * hidden, 4))


def head_cost(name: str, table: tuple[int, ...], tp: int, tp_index: int) -> BlockCost:
    ids, hidden = len(width_share(table[0], tp, tp_index)), table[1]
    output = LinearCost(hidden, ids, "column", padding=-ids % VOCAB_ALIGNMENT, weights=(name,))
    return BlockCost((output,), forward=Pointwise(2 * hidden, ids, 4), backward=Pointwise(4 * hidden, 2 * ids, 4))


def stream_traffic(workload: Workload, layout: Layout, sums: int, gathers: int) -> dict[str, int]:
    """Without sequence parallelism a sum is an all-reduce, and nothing needs gathering."""
    size = stream_bytes(workload, layout)
    if layout.sequence_parallel:
        return {"reduce_scatter": sums * size * layout.tp, "all_gather": gathers * size * layout.tp}
    return {"all_reduce": sums * size, "all_gather": 0}


def loss_traffic(workload: Workload, layout: Layout) -> int:
    """The loss all-gathers two numbers a token from each rank."""
    return layout.tp * micro_batch_tokens(workload, layout) * 2 * FP32


class StreamTensors:
    """The forms of one micro-batch's residual stream. Sizes are in bytes, and counts in elements.

    A CPU run may be uncompiled, so its fp32 intermediates count too.
    """

    def __init__(self, workload: Workload, layout: Layout, device_type: DeviceType) -> None:
        self.workload, self.layout, self.device_type = workload, layout, device_type
        self.tokens, self.item, self.eager = (
            micro_batch_tokens(workload, layout),
            workload.item_bytes,
            device_type == "cpu",
        )
        self.widened = FP32 if self.eager and self.item < FP32 else 0
        """Bytes an element for the fp32 copy of an operand."""
        self.selective = layout.recompute == "selective" and workload.traits.fused_attention
        self.stream_count = stream_rows(workload, layout) * workload.model.hidden
        self.whole_count = self.tokens * workload.model.hidden
        self.stream, self.whole = self.stream_count * self.item, self.whole_count * self.item
        self.gathered = self.whole if layout.splits_sequence else 0
        # gloo's reduce-scatter receives every rank's term before it adds them.
        self.scattered = self.stream + self.eager * self.whole if layout.splits_sequence else 0

    def norm_work(self) -> int:
        return (2 + self.selective) * self.stream + self.eager * (3 * FP32 + self.widened) * self.stream_count


def embedding_memory(sizes: StreamTensors) -> BlockMemory:
    """Its backward pass is not fused on any device."""
    backward = sizes.stream + sizes.gathered + sizes.whole_count * FP32 * (2 if sizes.item < FP32 else 1)
    return BlockMemory(backward_work=backward, forward_work=sizes.whole + max(sizes.whole, sizes.scattered))


def head_memory(sizes: StreamTensors, cost: BlockCost, is_capped: bool = False) -> BlockMemory:
    tokens = (
        min(sizes.tokens, LOSS_CHUNK_TOKENS[sizes.device_type]) if sizes.workload.traits.chunked_loss else sizes.tokens
    )
    # Unfused, the log-sum-exp takes their exponentials in fp32, from a copy if they are narrow or have padding to mask.
    output = cost.linears[-1]
    copies = sizes.eager * (1 + (sizes.item < FP32 or output.padding > 0))
    logits = tokens * output.outputs * ((1 + is_capped) * sizes.item + copies * FP32)
    product = sizes.stream + sizes.gathered + sizes.whole + max(logits, sizes.scattered)
    return BlockMemory(backward_work=max(product, sizes.norm_work()))
