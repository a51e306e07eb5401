"""The bytes that a step exchanges, counted as the ledger counts them."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from meshwright.config.settings import AXES, PipelineSchedule
from meshwright.planner.memory_buckets import BucketSize, rank_buckets
from meshwright.spec.layout import Layout
from meshwright.spec.partition import head_share, stage_blocks
from meshwright.spec.schedule import Phase, pass_order
from meshwright.spec.workload import Workload, micro_batch_tokens, stage_layers, stream_rows, widths

_Entry = tuple[str, str, int]
"""Group, operation and bytes."""

_FP32 = 4
_AXIS_OF_GROUP = {
    "tp": "tp",
    "kv": "tp",
    "cp": "cp",
    "pp": "pp",
    "tied": "pp",
    "data": "dp",
    "zero": "dp",
    "replica": "dp",
}


def step_traffic(workload: Workload, layout: Layout, rank: int) -> dict[tuple[str, str], int]:
    """Bytes by group and operation. A collective counts its whole tensor, and a transfer counts at its sender."""
    return _Rank(workload, layout, layout.coordinate(rank, "tp"), layout.coordinate(rank, "pp")).traffic()


def axis_bytes(workload: Workload, layout: Layout) -> dict[str, int]:
    """For each axis, what its busiest rank sends in a step when collectives run as rings.

    Sums over copied KV heads count under tp, those over a tied embedding under pp, and all of ZeRO's under dp.
    """
    model, busiest = workload.model, dict.fromkeys(AXES, 0)
    unlike = {
        (widths(model, layout.tp, i), len(head_share(model, layout.tp, i).kv_holders)): i for i in range(layout.tp)
    }
    for tp_index in unlike.values():
        for pp_index in range(layout.pp):
            sent = _Rank(workload, layout, tp_index, pp_index).wire_bytes()
            busiest = {axis: max(most, sent[axis]) for axis, most in busiest.items()}
    return busiest


class _Rank:
    def __init__(self, workload: Workload, layout: Layout, tp_index: int, pp_index: int) -> None:
        model = workload.model
        self._workload, self._layout, self._tp_index, self._pp_index = workload, layout, tp_index, pp_index
        self._layers = sum(stage_layers(model, workload.seq_len, layout.stages)[pp_index :: layout.pp])
        self._is_first, self._is_last = pp_index == 0, pp_index == layout.pp - 1
        self._micro_batches = layout.accumulation(workload.global_batch)
        self._redone = layout.recompute == "full"
        self._stream_bytes = stream_rows(workload, layout) * model.hidden * workload.item_bytes
        self._group_sizes = {
            "tp": layout.tp,
            "kv": len(head_share(model, layout.tp, tp_index).kv_holders),
            "cp": layout.cp,
            "pp": layout.pp,
            "tied": min(layout.pp, 2),
            "zero": layout.zero_shards,
            "replica": layout.replicas,
            "data": layout.dp * layout.cp,
        }

    def traffic(self) -> dict[tuple[str, str], int]:
        totals: Counter[tuple[str, str]] = Counter()
        for group, operation, size in (*self._tensor(), *self._transfers(), *self._parameters()):
            if size and self._group_sizes[group] > 1:
                is_all_of_data = group in ("zero", "replica") and not self._layout.is_hybrid
                totals["data" if is_all_of_data else group, operation] += size
        return dict(totals)

    def wire_bytes(self) -> Counter[str]:
        sent: Counter[str] = Counter()
        for (group, operation), size in self.traffic().items():
            ranks, laps = self._group_sizes[group], 2 if operation == "all_reduce" else 1
            sent[_AXIS_OF_GROUP[group]] += size if operation == "send" else laps * size * (ranks - 1) // ranks
        return sent

    def _tensor(self) -> Iterator[_Entry]:
        layout, ends = self._layout, self._is_first + self._is_last
        streams = self._micro_batches * self._stream_bytes
        sums = (4 + self._redone) * self._layers + ends
        if layout.sequence_parallel:
            yield "tp", "reduce_scatter", sums * streams * layout.tp
            gathers = 6 + 2 * self._redone + 2 * (layout.schedule == "zero-bubble")
            yield "tp", "all_gather", (gathers * self._layers + ends) * streams * layout.tp
        else:
            yield "tp", "all_reduce", sums * streams
        # The loss takes two numbers a token from each rank.
        tokens = self._micro_batches * micro_batch_tokens(self._workload, layout)
        yield "tp", "all_gather", self._is_last * layout.tp * tokens * 2 * _FP32

    def _transfers(self) -> Iterator[_Entry]:
        workload, layout, model = self._workload, self._layout, self._workload.model
        kv_heads = widths(model, layout.tp, self._tp_index).kv_heads
        block = 2 * micro_batch_tokens(workload, layout) * kv_heads * model.head_dim
        hops = self._micro_batches * self._layers * (layout.cp - 1)
        yield "cp", "send", hops * block * ((2 + self._redone) * workload.item_bytes + _FP32)
        boundaries = 2 * layout.virtual_stages - self._is_first - self._is_last
        yield "pp", "send", self._micro_batches * boundaries * self._stream_bytes

    def _parameters(self) -> Iterator[_Entry]:
        workload, layout, model = self._workload, self._layout, self._workload.model
        parts, ends = self._group_sizes["data"], self._is_first + self._is_last
        zero = layout.zero if layout.zero_shards > 1 else 0
        buckets = rank_buckets(
            model, workload.traits.gated_mlp, layout.tp, self._tp_index, parts, self._layers, self._is_last
        )
        tables = min(ends, 1) if model.tied else ends
        table = BucketSize("tied" if model.tied and layout.pp > 1 else None, buckets.table)
        layer_gathers, table_gathers = self._gathers_under_zero_3() if zero == 3 else (self._layers, tables)
        each_pass = self._micro_batches if zero >= 2 else 0
        for bucket in buckets.vectors:
            yield from self._bucket(bucket, count=1, reductions=1, gathers=1)
        for bucket in buckets.layer:
            yield from self._bucket(bucket, self._layers, self._layers * (each_pass or 1), layer_gathers)
        yield from self._bucket(table, tables, ends * each_pass or tables, table_gathers)

    def _bucket(self, bucket: BucketSize, count: int, reductions: int, gathers: int) -> Iterator[_Entry]:
        """For `count` buckets of one size, with their reductions and gathers added up."""
        gradient = bucket.elements * _FP32
        yield "zero", "reduce_scatter", reductions * gradient
        yield "zero", "all_gather", gathers * bucket.elements * self._workload.item_bytes
        shards = count * gradient // self._group_sizes["zero"]
        if bucket.copies:
            yield "replica", "reduce_scatter", shards
            yield bucket.copies, "all_reduce", shards // self._group_sizes["replica"]
            yield "replica", "all_gather", shards
        else:
            yield "replica", "all_reduce", shards

    def _gathers_under_zero_3(self) -> tuple[int, int]:
        layout, model = self._layout, self._workload.model
        stages = stage_blocks(model, self._workload.seq_len, layout.stages)
        return _count_gathers(stages, model.tied, layout.schedule, layout.pp, self._micro_batches, self._pp_index)


@lru_cache(maxsize=1024)
def _count_gathers(
    stages: tuple[range, ...], tied: bool, schedule: PipelineSchedule, pp: int, micro_batches: int, pp_index: int
) -> tuple[int, int]:
    """Of layers and of tables. Every visit gathers its weights, unless the visit before it used the same ones."""
    output = stages[-1][-1]
    visits: dict[tuple[int, Phase], list[int]] = {}
    for stage in range(pp_index, len(stages), pp):
        # The output layer does all of its work in the backward pass.
        visits[stage, Phase.FORWARD] = [block for block in stages[stage] if block != output]
        visits[stage, Phase.BACKWARD] = [0 if tied and block == output else block for block in reversed(stages[stage])]
    gathers = Counter(block for blocks in visits.values() for block in blocks)
    gathers = Counter({block: count * micro_batches for block, count in gathers.items()})
    previous = None
    for stage, _, phase in pass_order(schedule, pp, len(stages) // pp, micro_batches, pp_index):
        if phase == Phase.WEIGHTS:
            # It reads no weights, but in a stage with layers it does come between two visits that do.
            previous = None if any(0 < block < output for block in stages[stage]) else previous
        elif blocks := visits[stage, phase]:
            if blocks[0] == previous:
                gathers[blocks[0]] -= 1
            previous = blocks[-1]
    tables = gathers[0] + gathers[output]
    return gathers.total() - tables, tables
