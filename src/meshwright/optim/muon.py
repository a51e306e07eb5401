"""Muon, as torch.optim.Muon has it with Nesterov momentum and `match_rms_adamw`.

The momentum is sharded as AdamW's moments are. Round by round, an all-to-all brings each matrix whole to one rank,
which orthogonalizes it, and a second one takes the pieces of the update back.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.group import Group
from meshwright.comm.mesh import Mesh, join_groups
from meshwright.config.settings import OptimizerSettings
from meshwright.ops.device import to_device
from meshwright.ops.update import orthogonalize
from meshwright.parallel.block import Rank
from meshwright.spec.layout import STAGE_AXES
from meshwright.spec.muon import Fusion, Matrix, Piece, Sharing, group_name

_MOMENTUM = 0.95
_ADAMW_RMS = 0.2
_BAND_ELEMENTS = 2**22


class _Stack(NamedTuple):
    """Matrices of one shape and fusion, which a rank orthogonalizes as a batch."""

    shape: tuple[int, ...]
    parts: list[Tensor]
    is_transposed: bool
    """These two are the `Fusion`, on the device."""
    matrices: list[tuple[Matrix, list[tuple[Piece, int]]]]
    """Each with its pieces, and where those lie in what the rank receives."""


class _Round(NamedTuple):
    group: Group
    own: list[Piece]
    """In the order in which they are sent."""
    sent: list[int]
    received: list[int]
    stacks: list[_Stack]


class Muon:
    def __init__(
        self, rank: Rank, exp_avg: Sequence[Tensor], fusions: Mapping[str, Fusion], settings: OptimizerSettings
    ) -> None:
        """Every rank must call this at the same point. `exp_avg` has a buffer for each of the rank's buckets."""
        mesh, self._dtype, self._weight_decay = rank.mesh, rank.dtype, settings.weight_decay
        self._momentum = _MOMENTUM if settings.momentum is None else settings.momentum
        self._stopwatch = mesh.ledger.stopwatch
        on_device = cache(lambda channels: to_device(torch.tensor(channels), mesh.device))
        held = zip(rank.parameters.buckets, exp_avg, strict=True)
        self._held = {bucket.plan.key: (bucket, own) for bucket, own in held if bucket.plan.key.rule == "muon"}
        self._rounds: list[_Round] = []
        for is_expert in (False, True)[: 1 + bool(rank.model.experts)]:
            sharing = Sharing(rank.model, mesh.layout, rank.seq_len, mesh.rank, is_expert)
            group = _group(mesh, is_expert)
            self._rounds += [_plan_round(group, sharing, dealt, fusions, on_device) for dealt in sharing.rounds()]

    def update(self, lr: float, grad_divisor: Tensor, skip: Tensor) -> None:
        """It leaves the gradient clipped. A skipped update changes nothing, and leaves the gradient as evidence."""
        grad_divisor = grad_divisor.masked_fill(skip, 1)
        decay = torch.full_like(grad_divisor, 1 - lr * self._weight_decay).masked_fill(skip, 1)
        for bucket, momentum in self._held.values():
            bucket.owned_grad.div_(grad_divisor)
            for grad, band in zip(bucket.owned_grad.split(_BAND_ELEMENTS), momentum.split(_BAND_ELEMENTS), strict=True):
                torch.where(skip, band, band.lerp(grad, 1 - self._momentum), out=band)
            bucket.own_part(bucket.master).mul_(decay)
        # Waiting for a rank with larger matrices is the optimizer's time, and makes no straggler of that rank.
        with self._stopwatch.paused():
            for each in self._rounds:
                self._run(each, lr, skip)
            for bucket, _ in self._held.values():
                if bucket.has_replicas:
                    bucket.replica.all_gather(bucket.own_part(bucket.master), "muon", bucket.master).wait()
                bucket.publish_master()

    def _run(self, current: _Round, lr: float, skip: Tensor) -> None:
        own = skip.new_empty(sum(current.sent), dtype=self._dtype)
        slots = list(zip(current.own, own.split([piece.size for piece in current.own]), strict=True))
        for piece, slot in slots:
            bucket, momentum = self._held[piece.bucket]
            grad, momentum = (bucket.own_part(buffer)[piece.span] for buffer in (bucket.owned_grad, momentum))
            slot.copy_(grad.lerp(momentum, self._momentum))
        arrived = current.group.all_to_all(own, current.sent, current.received, "muon").wait()
        for stack in current.stacks:
            _orthogonalize(stack, arrived)
        arrived.masked_fill_(skip, 0)
        current.group.all_to_all(arrived, current.received, current.sent, "muon", own).wait()
        for piece, slot in slots:
            bucket, _ = self._held[piece.bucket]
            bucket.own_part(bucket.master)[piece.span].sub_(slot, alpha=lr)


def _orthogonalize(stack: _Stack, arrived: Tensor) -> None:
    """The pieces in `arrived` become those of the update."""
    whole = arrived.new_empty(len(stack.matrices), *stack.shape)
    places = list(_places(stack, whole, arrived))
    for in_matrix, in_transit in places:
        in_matrix.copy_(in_transit)
    by_outputs = whole.mT if stack.is_transposed else whole
    for channels in stack.parts:
        by_outputs.index_copy_(1, channels, _update_for(by_outputs.index_select(1, channels)))
    if not stack.parts:
        whole.copy_(_update_for(whole))
    for in_matrix, in_transit in places:
        in_transit.copy_(in_matrix)


def _update_for(matrices: Tensor) -> Tensor:
    """With the size of AdamW's, so that one learning rate serves both."""
    return orthogonalize(matrices).mul_(_ADAMW_RMS * math.sqrt(max(matrices.shape[1:])))


def _places(stack: _Stack, whole: Tensor, arrived: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for target, (matrix, pieces) in zip(whole, stack.matrices, strict=True):
        for piece, at in pieces:
            for box in piece.boxes:
                yield target.view(matrix.box.shape)[box.within(matrix.box)], arrived[at : at + box.size].view(box.shape)
                at += box.size


def _group(mesh: Mesh, is_expert: bool) -> Group:
    if (name := group_name(mesh.layout, is_expert)) == "stage":
        return join_groups(name, mesh.layout.groups(STAGE_AXES), mesh.ledger)
    return {"data": mesh.data, "tp": mesh.tp, "expert_data": mesh.expert_data}[name]


def _plan_round(
    group: Group,
    sharing: Sharing,
    dealt: Sequence[tuple[Matrix, int]],
    fusions: Mapping[str, Fusion],
    on_device: Callable[[Sequence[int]], Tensor],
) -> _Round:
    """Between any two ranks, the pieces travel in the order of `dealt`."""
    by_owner = sorted(dealt, key=lambda pair: pair[1])
    own = [(piece, owner) for matrix, owner in by_owner for piece in sharing.own_pieces(matrix)]
    owned = {matrix: list(sharing.pieces(matrix)) for matrix, owner in dealt if owner == group.index}
    received = _counts(group, ((piece, piece.holder) for pieces in owned.values() for piece in pieces))
    cursors = list(accumulate(received, initial=0))
    stacks = defaultdict(list)
    for matrix, pieces in owned.items():
        stacks[matrix.shape, fusions[matrix.name]].append((matrix, [(each, cursors[each.holder]) for each in pieces]))
        for piece in pieces:
            cursors[piece.holder] += piece.size
    batches = [
        _Stack(shape, list(map(on_device, fusion.parts)), fusion.is_transposed, matrices)
        for (shape, fusion), matrices in stacks.items()
    ]
    return _Round(group, [piece for piece, _ in own], _counts(group, own), received, batches)


def _counts(group: Group, pieces: Iterable[tuple[Piece, int]]) -> list[int]:
    counts = [0] * group.size
    for piece, peer in pieces:
        counts[peer] += piece.size
    return counts
