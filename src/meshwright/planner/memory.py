"""The allocator's peak on the heaviest rank. docs/memory-model.md says what is counted."""

from dataclasses import dataclass
from functools import lru_cache

from meshwright.cluster.hardware import DeviceType
from meshwright.models.llama.memory import Footprint, footprint
from meshwright.planner.memory_buckets import rank_buckets
from meshwright.planner.memory_peaks import PeakPoints, heavy_ranks, made_whole
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.workload import Workload, layers_by_stage, micro_batch_tokens, widths

_FP32, _INT64 = 4, 8
# Two sends stay referenced until later ones replace them, and one receive is posted ahead.
_BOUNDARIES_IN_FLIGHT = 3


@dataclass(frozen=True)
class Memory:
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    """Adam's two moments, and the fp32 master weights where the working weights are narrower."""
    activations_bytes: int
    """What forward passes have kept at the moment of the peak."""
    buffers_bytes: int
    """All else at that moment: a block's work, logits, what ZeRO has made whole, and tensors on their way."""
    pp_index: int

    @property
    def total_bytes(self) -> int:
        state = self.weights_bytes + self.gradients_bytes + self.optimizer_bytes
        return state + self.activations_bytes + self.buffers_bytes


def peak_memory(workload: Workload, layout: Layout, device_type: DeviceType) -> Memory:
    model = workload.model
    tp_index = heaviest_tp_index(model, layout.tp)
    sizes = footprint(workload, layout, widths(model, layout.tp, tp_index), device_type)
    ranks = heavy_ranks(layers_by_stage(workload, layout.stages), layout.pp)
    if layout.schedule == "zero-bubble":
        # A later rank postpones more, so the last of a run of equal ranks can be the heaviest too.
        layers = layers_by_stage(workload, layout.stages)
        ranks += tuple((index, (count,)) for index, count in enumerate(layers[:-1]) if count > layers[index + 1])
    peaks = [_rank_peak(workload, layout, device_type, sizes, tp_index, *rank) for rank in ranks]
    heaviest = max(peaks, key=sum)
    return Memory(*heaviest, pp_index=ranks[peaks.index(heaviest)][0])


@lru_cache(maxsize=1024)
def heaviest_tp_index(model: ModelSpec, tp: int) -> int:
    def layer_columns(index: int) -> int:
        share = widths(model, tp, index)
        return 2 * (share.heads + share.kv_heads) * model.head_dim + 3 * share.mlp

    return max(range(tp), key=layer_columns)


def _rank_peak(
    workload: Workload,
    layout: Layout,
    device_type: DeviceType,
    sizes: Footprint,
    tp_index: int,
    pp_index: int,
    stages: tuple[int, ...],
) -> tuple[int, int, int, int, int]:
    """The byte counts of `Memory`."""
    model, item, layers, parts = workload.model, workload.item_bytes, sum(stages), layout.dp * layout.cp
    shards, is_first, is_last = layout.zero_shards, pp_index == 0, pp_index == layout.pp - 1
    zero = layout.zero if shards > 1 else 0
    buckets = rank_buckets(model, workload.traits.gated_mlp, layout.tp, tp_index, parts, layers, is_last)
    layer, vectors = sum([size for _, size in buckets.layer]), sum([size for _, size in buckets.vectors])
    matrices = layers * layer + buckets.table * ((is_first or is_last) if model.tied else is_first + is_last)

    weights = (matrices // (shards if zero == 3 else 1) + vectors) * item
    # In fp8 a layer's matrices are also held in two layouts, for as long as they are whole.
    casts = 2 * (workload.precision == "fp8")
    weights += casts * layer * (min(1, layers) if zero == 3 else layers)
    gradients = (matrices // (shards if zero >= 2 else 1) + vectors) * _FP32
    optimizer = (matrices + vectors) // shards * _FP32 * (3 if item < _FP32 else 2)

    whole_layer, whole_table = (
        made_whole(elements, item, zero, shards, device_type) for elements in (layer, buckets.table)
    )
    micro_batches = layout.accumulation(workload.global_batch)
    activations, buffers = PeakPoints(layout, micro_batches, pp_index, stages, sizes, whole_layer, whole_table).peak()
    buffers += _lasting_bytes(workload, layout, micro_batches, sizes)
    if not workload.traits.chunked_loss:
        # Megatron-LM adds up gradients in place, and hands autograd a placeholder for each shape of matrix.
        buffers += (layer + is_last * buckets.table) * item
    return weights, gradients, optimizer, activations, buffers


def _lasting_bytes(workload: Workload, layout: Layout, micro_batches: int, sizes: Footprint) -> int:
    """The step's tokens and labels, the rotary table, and what is on its way between stages."""
    ids = 2 * _INT64 * micro_batches * micro_batch_tokens(workload, layout)
    rotations = workload.seq_len // layout.cp * workload.model.head_dim * _FP32
    boundaries = min(_BOUNDARIES_IN_FLIGHT, micro_batches * layout.virtual_stages) if layout.pp > 1 else 0
    return ids + rotations + boundaries * sizes.stream
