"""What all routers of a rank share: the load of each expert, and the two ways to balance it.

Both rest on whole-number counts, of a sequence or of the global batch, so neither depends on the layout.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.group import Pending
from meshwright.ops.device import to_device
from meshwright.ops.routing import top_k
from meshwright.parallel.block import MicroBatch, Rank
from meshwright.parallel.dispatch import Dispatch
from meshwright.parallel.sequence import SequenceParallel
from meshwright.parallel.vocabulary import IGNORED


class Routed(NamedTuple):
    """One layer's routing of a micro-batch. Recomputation keeps it, so nothing is chosen or counted twice."""

    dispatch: Dispatch
    sequence_loads: Pending | None
    """[sequences, experts], over all ranks that hold a part of them."""


class RoutingReport(NamedTuple):
    """Of a step, still on the device, and equal on all ranks."""

    load: Tensor
    """[sparse layers, experts]: the copies of tokens that each expert got."""
    balance_loss: Tensor | None
    """Without its weight."""


class Routing:
    def __init__(self, rank: Rank) -> None:
        assert rank.model.experts is not None
        self.experts, self._mesh, self._balance = rank.model.experts, rank.mesh, rank.balance
        self.share = rank.tensor if rank.tensor.is_split else SequenceParallel(rank.mesh.tp, True, 1)
        """It gives each tensor rank the tokens that it routes."""
        self._rows = {block: row for row, block in enumerate(self.experts.blocks)}
        self.bias = torch.zeros(len(self._rows), self.experts.total, dtype=torch.float32, device=rank.mesh.device)
        """Every rank holds all of it, and moves it alike."""
        self.has_bias = self._balance.form == "bias" or bool(self.experts.biases)
        is_biased = [[block in self.experts.biased_blocks] for block in self.experts.blocks]
        self._is_biased = to_device(torch.tensor(is_biased), self.bias.device)
        self._load = torch.zeros_like(self.bias, dtype=torch.int64)
        self._loss_sum, self._loss_scale = self.bias.new_zeros((), dtype=torch.float64), 1.0
        self.on_choice: Callable[[int, MicroBatch, Tensor], None] | None = None
        self.overrule: Callable[[int, MicroBatch, Tensor], Tensor] | None = None
        """With these two, `verify` has one process follow the choices that a layout made."""

    def bias_of(self, block: int) -> Tensor:
        return self.bias[self._rows[block]]

    def load_bias(self, by_block: Mapping[int, Tensor]) -> None:
        """Once there, a bias stays in use, also where the run no longer moves it."""
        for block in by_block.keys() & self._rows.keys():
            self.bias_of(block).copy_(to_device(by_block[block], self.bias.device))
            self.has_bias = True

    def choose(self, block: int, batch: MicroBatch, values: Tensor, scores: Callable[[], Tensor] | None) -> Tensor:
        """The experts with the largest `values`. Given `scores`, the bias is still to be added, and to those."""
        if scores and self.has_bias:
            values = scores() + self.bias_of(block)
        choice = top_k(values, self.experts.top_k)
        return self.overrule(block, batch, choice) if self.overrule else choice

    def own(self, per_token: Tensor) -> Tensor:
        """The rows of the tokens that this rank routes."""
        return self.share.own_rows(per_token)[: self.share.own_tokens(len(per_token))]

    def route(self, block: int, batch: MicroBatch, choice: Tensor) -> Routed:
        """`choice` is of this rank's own tokens."""
        dispatch, loads = Dispatch(self._mesh.ep, self.experts.total, choice), None
        if self.on_choice:
            self.on_choice(block, batch, choice)
        if batch.step is None:
            return Routed(dispatch, None)
        self._load[self._rows[block]].add_(dispatch.load)
        if self._balance.form == "sequence":
            sequences, counted = self._sequences(batch)
            cells, ones = sequences[:, None] * self.experts.total + choice, counted[:, None].long().expand_as(choice)
            counts = choice.new_zeros(len(batch.rows) * self.experts.total)
            counts.scatter_add_(0, cells.flatten(), ones.flatten())
            loads = self._mesh.sequence.all_reduce(counts.view(len(batch.rows), -1), "counts")
        return Routed(dispatch, loads)

    def balance_gradient(self, routed: Routed, batch: MicroBatch, scores: Callable[[], Tensor]) -> Tensor | None:
        """That of the weighted balance loss, by this rank's scores, in which it is linear. Call it once a routing.

        Where c of a sequence's n counted tokens chose an expert, each adds experts * c / n times its score for it.
        """
        if routed.sequence_loads is None:
            return None
        loads, (sequences, counted) = routed.sequence_loads.wait(), self._sequences(batch)
        tokens = (loads.sum(1, keepdim=True) // self.experts.top_k).clamp(min=1)
        slopes = (loads / tokens * (self.experts.total / len(self._rows)))[sequences] * counted[:, None]
        self._loss_sum += (slopes * scores()).sum(dtype=torch.float64)
        return slopes * (self._balance.weight * self._loss_scale)

    def _sequences(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """For each of this rank's tokens, its sequence and whether it counts in the loss."""
        numbers = torch.arange(len(batch.labels), device=batch.labels.device) // (len(batch.labels) // len(batch.rows))
        return self.own(numbers), self.own(batch.labels) != IGNORED

    def begin_step(self, loss_scale: float) -> None:
        self._load, self._loss_scale = torch.zeros_like(self._load), loss_scale
        self._loss_sum = torch.zeros_like(self._loss_sum)

    def finish_step(self, skip: Tensor) -> RoutingReport:
        """It moves the bias of each expert towards the mean load, unless the update is skipped."""
        world, (form, weight) = self._mesh.world, self._balance
        load = world.all_reduce(self._load, "load").wait()
        if form == "bias":
            shortfall = load.sum(1, keepdim=True) - self.experts.total * load
            self.bias += (shortfall.sign() * (self._is_biased & ~skip)).float() * weight
        loss = world.all_reduce(self._loss_sum, "loss").wait() * self._loss_scale if form == "sequence" else None
        return RoutingReport(load, loss)
