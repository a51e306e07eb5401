"""One flat bucket of parameters, and what each ZeRO stage keeps of it.

                    stage 0   stage 1   stage 2   stage 3
    fp32 master     whole     part      part      part
    fp32 gradient   whole     whole     part      part
    working weights whole     whole     whole     part

A buffer that is kept only in part is made whole for the moment that a block needs it.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from meshwright.comm.group import Pending
from meshwright.comm.mesh import Mesh
from meshwright.kernels.norm import sum_of_squares
from meshwright.spec.buckets import BucketPlan
from meshwright.spec.shard import Box, Shard

Reader = Callable[[str, Box], Tensor]
"""Gives a box of the parameter with that name, from wherever its values come."""

_READ_ELEMENTS = 2**22
# A NaN in an activation fills rows or columns of a gradient, and a prime stride meets both.
_SAMPLE_STRIDE = 251


class Bucket:
    def __init__(self, plan: BucketPlan, mesh: Mesh, dtype: torch.dtype) -> None:
        self.plan, self._data, self._device = plan, mesh.data, mesh.device
        self._copies = mesh.copies(plan.copies) if plan.copies else None
        self._part = plan.part(mesh.data.index)
        # Where `master` and `owned_grad` lie in the whole bucket.
        self.span = self._part if plan.zero else slice(0, plan.size)
        owned_size = self.span.stop - self.span.start

        self.weights = self._zeros(plan.size, dtype) if plan.zero < 3 else None
        self.grad = self._zeros(plan.size, torch.float32) if plan.zero < 2 else None
        self._owned_weights = self._zeros(owned_size, dtype) if self.weights is None else self.weights[self.span]
        self.owned_grad = self._zeros(owned_size, torch.float32) if self.grad is None else self.grad[self.span]
        self.master = self._owned_weights if dtype == torch.float32 else self._zeros(owned_size, torch.float32)

        self.unreduced_sum = self._zeros(1, torch.float32)
        """Of this rank's own gradient. Once reduced, a NaN is everywhere, and only this tells where it came from."""
        self._gather: Pending | None = None
        self._reduction: Pending | None = None

    def own_part(self, owned: Tensor) -> Tensor:
        """Of a buffer shaped like `master`, the part that no other rank of dp x cp answers for."""
        return owned if self.plan.zero else owned[self._part]

    def unique_pieces(self, owned: Tensor) -> Iterator[tuple[Shard, Box, Tensor]]:
        """The boxes in a buffer shaped like `master` that this rank answers for. All ranks' cover the model once."""
        if self.plan.is_first_copy:
            part = self.own_part(owned)
            for shard, box, offset in self.plan.pieces(self._part):
                yield shard, box, part[offset : offset + box.size].view(box.shape)

    def fill(self, owned: Tensor, read: Reader) -> None:
        """Fill a buffer shaped like `master`, reading only what this rank owns, a bounded band at a time."""
        for shard, box, offset in self.plan.pieces(self.span):
            target = owned[offset : offset + box.size].view(box.shape)
            for band in box.bands(_READ_ELEMENTS):
                target[band.within(box)].copy_(read(shard.name, band))

    def publish_master(self) -> None:
        """Refresh the working weights after `master` has changed. The other ranks' parts come with the next fetch."""
        if self.master is not self._owned_weights:
            self._owned_weights.copy_(self.master)
        self._gather = None

    def fetch_weights(self) -> Pending:
        if self._gather is None:
            if self.weights is None:
                self.weights = self._owned_weights.new_empty(self.plan.size)
            gathers = self.plan.zero > 0
            self._gather = (
                self._data.all_gather(self._owned_weights, "weights", self.weights)
                if gathers
                else Pending(self.weights)
            )
        return self._gather

    def release_weights(self) -> None:
        if self.plan.zero == 3:
            self.weights = self._gather = None

    def zero_grad(self) -> None:
        (self.owned_grad if self.grad is None else self.grad).zero_()
        self.unreduced_sum.zero_()

    def open_grad(self) -> None:
        if self.grad is None:
            self.grad = self._zeros(self.plan.size, torch.float32)

    def start_reduction(self) -> None:
        assert self.grad is not None
        self.finish_reduction()
        self._note_own_gradient(self.grad)
        if self.plan.zero >= 2:
            self._reduction, self.grad = self._data.reduce_scatter(self.grad, "gradients"), None
        elif self.plan.zero == 1 or self._copies:
            self._reduction = self._data.reduce_scatter(self.grad, "gradients", self.grad[self._part])
        else:
            self._reduction = self._data.all_reduce(self.grad, "gradients")

    def finish_reduction(self) -> None:
        if self._reduction is not None:
            reduced, self._reduction = self._reduction.wait(), None
            if self.plan.zero >= 2:
                self.owned_grad += reduced

    def sum_over_copies(self) -> None:
        """After the reduction over dp x cp. Each element is summed by one group, so its replicas agree bit for bit."""
        if self._copies:
            part = self._copies.all_reduce(self.own_part(self.owned_grad), "copies").wait()
            if self.plan.zero == 0:
                self._data.all_gather(part, "gradients", self.owned_grad).wait()

    def unique_grad_squares(self) -> Tensor:
        return sum_of_squares(self.own_part(self.owned_grad)) * self.plan.is_first_copy

    def _note_own_gradient(self, grad: Tensor) -> None:
        if self._data.size > 1:
            self.unreduced_sum += grad[::_SAMPLE_STRIDE].sum()

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self._device)
