"""Which rank orthogonalizes each of Muon's matrices, and which ranks hold its pieces. Each rank works it out alone."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshwright.spec.buckets import BucketKey, BucketPlan, plan_buckets
from meshwright.spec.layout import STAGE_AXES, Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, Param, whole_box

NEWTON_SCHULZ_STEPS = 5
_LEAST_SHARE = 2**24


class Fusion(NamedTuple):
    """The logical matrices of a weight. Without parts, it is one."""

    parts: tuple[Sequence[int], ...] = ()
    """The output channels of each."""
    is_transposed: bool = False
    """Whether the weight is kept as [inputs, outputs]."""


class Matrix(NamedTuple):
    """What travels to one rank: a parameter, or one expert of a stack. It may be fused."""

    name: str
    box: Box
    shape: tuple[int, ...]


class Piece(NamedTuple):
    """The elements of a matrix that lie in one rank's part of a bucket."""

    holder: int
    bucket: BucketKey
    span: slice
    """Within the part."""
    boxes: tuple[Box, ...]
    """The same elements in the parameter, in order."""

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)


def newton_schulz_macs(shape: Sequence[int]) -> int:
    short, long = sorted(shape)
    return NEWTON_SCHULZ_STEPS * short * short * (2 * long + short)


def round_share(largest: int) -> int:
    """The elements that a rank gets in a round, on average, where the largest matrix has so many."""
    return max(_LEAST_SHARE, largest)


def group_name(layout: Layout, is_expert: bool) -> str:
    """Of the ranks that share the work: all of a pipeline stage, or those with the same experts."""
    if is_expert:
        return "expert_data"
    return "data" if layout.tp == 1 else "tp" if layout.tp == layout.stage_ranks else "stage"


class Sharing:
    """The dense matrices or the experts of one rank's group. Ranks are counted within that group."""

    def __init__(self, model: ModelSpec, layout: Layout, seq_len: int, rank: int, is_expert: bool) -> None:
        groups = layout.data_groups(True) if is_expert else layout.groups(STAGE_AXES)
        ranks, sharding = next(ranks for ranks in groups if rank in ranks), layout.sharding(is_expert)
        self.size, self.index = len(ranks), ranks.index(rank)
        # The ranks with the same slices: tp does not cut experts.
        alike: dict[int, list[int]] = {}
        for index, member in enumerate(ranks):
            alike.setdefault(0 if is_expert else layout.coordinate(member, "tp"), []).append(index)
        self._holders = [{sharding.part_index(n): index for n, index in enumerate(own)} for own in alike.values()]
        self._own_slices, self._own_part = next(
            (number, part)
            for number, holders in enumerate(self._holders)
            for part, index in holders.items()
            if index == self.index
        )
        place = layout.coordinate(rank, "pp"), layout.ep_index(rank)
        self._slices = [
            {
                param.name: (plan, param, offset)
                for plan in plan_buckets(model, layout, seq_len, tp_index, *place)
                if plan.key.rule == "muon" and plan.key.is_expert == is_expert
                for param, offset in zip(plan.params, plan.offsets, strict=False)
            }
            for tp_index in alike
        ]

    def rounds(self) -> Iterator[list[tuple[Matrix, int]]]:
        """Each matrix with its owner. Neighbouring layers go together, so that every rank has as much to send."""
        matrices = [matrix for _, param, _ in self._slices[0].values() for matrix in _matrices(param)]
        most = self.size * round_share(max((matrix.box.size for matrix in matrices), default=0))
        first = elements = 0
        for index, matrix in enumerate(matrices):
            if (elements := elements + matrix.box.size) > most:
                yield self._dealt(matrices[first:index])
                first, elements = index, matrix.box.size
        if matrices:
            yield self._dealt(matrices[first:])

    def _dealt(self, matrices: Sequence[Matrix]) -> list[tuple[Matrix, int]]:
        """The costliest first, each to the rank with the least work so far."""
        loads, dealt = [(0, index) for index in range(self.size)], []
        for matrix in sorted(matrices, key=lambda matrix: -newton_schulz_macs(matrix.shape)):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + newton_schulz_macs(matrix.shape), owner))
            dealt.append((matrix, owner))
        return dealt

    def pieces(self, matrix: Matrix) -> Iterator[Piece]:
        """All ranks'. Where tensor ranks hold copies, each copy is among them, so that each gets the same update."""
        for slices, holders in zip(self._slices, self._holders, strict=True):
            plan, held, start = _locate(matrix, *slices[matrix.name])
            for part in range(start // plan.part_size, math.ceil((start + held.size) / plan.part_size)):
                yield from _piece(plan, held, start, part, holders[part])

    def own_pieces(self, matrix: Matrix) -> Iterator[Piece]:
        """One or none."""
        return _piece(*_locate(matrix, *self._slices[self._own_slices][matrix.name]), self._own_part, self.index)


def _matrices(param: Param) -> list[Matrix]:
    whole = whole_box(param.shape)
    if not param.is_expert:
        return [Matrix(param.name, whole, param.shape)]
    return [Matrix(param.name, whole._replace(rows=range(row, row + 1)), param.shape[1:]) for row in param.box.rows]


def _locate(matrix: Matrix, plan: BucketPlan, param: Param, offset: int) -> tuple[BucketPlan, Box, int]:
    """What of the matrix the bucket holds, and where that begins."""
    held = param.box.overlap(matrix.box)
    return plan, held, offset + (held.rows.start - param.box.rows.start) * len(held.columns)


def _piece(plan: BucketPlan, held: Box, start: int, part: int, holder: int) -> Iterator[Piece]:
    edge = plan.part(part).start
    first, stop = max(start, edge), min(start + held.size, edge + plan.part_size)
    if first < stop:
        yield Piece(holder, plan.key, slice(first - edge, stop - edge), (*held.cover(first - start, stop - start),))
