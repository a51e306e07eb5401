"""One flat bucket of parameters, and what each ZeRO stage keeps of it.

                    stage 0   stage 1   stage 2   stage 3
    fp32 master     whole     part      part      part
    fp32 gradient   whole     whole     part      part
    working weights whole     whole     whole     part

A buffer that is kept only in part is made whole for the moment that a block needs it. The parts are cut over
its `zero` group, and each is the same on all ranks of a `replica` group. A frozen bucket's gradient and
moments are empty, and its working weights stand in for the master.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from meshwright.comm.group import Pending
from meshwright.comm.mesh import Mesh
from meshwright.ops.gemm import Operand
from meshwright.ops.update import sum_of_squares
from meshwright.spec.buckets import BucketPlan
from meshwright.spec.params import Box, Param

Reader = Callable[[str, Box], Tensor]
"""Gives a box of the parameter with that name, from wherever its values come."""

_READ_ELEMENTS = 2**22
# A NaN in an activation fills rows or columns of a gradient, and a prime stride meets both.
_SAMPLE_STRIDE = 251


class Bucket:
    def __init__(self, plan: BucketPlan, mesh: Mesh, dtype: torch.dtype) -> None:
        self.plan, self._device = plan, mesh.device
        data, self._zero, self.replica = mesh.data_groups(plan.key.is_expert)
        self._replica_group = mesh.replica_group(plan.replicated_over) if plan.replicated_over else None
        self.part = plan.part(mesh.layout.sharding(plan.key.is_expert).part_index(data.index))
        """The slice that only this rank of its data group saves and counts in the gradient norm."""
        self.span = plan.part(self._zero.index * self.replica.size, self.replica.size)
        """Where `master` and `owned_grad` lie in the whole bucket."""
        owned_size = self.span.stop - self.span.start

        self.weights = self._zeros(plan.size, dtype) if plan.zero < 3 else None
        self.grad = self._zeros(plan.size, torch.float32) if plan.zero < 2 and not plan.is_frozen else None
        self.owned_weights = self._zeros(owned_size, dtype) if self.weights is None else self.weights[self.span]
        grad_size = 0 if plan.is_frozen else owned_size
        self.owned_grad = self._zeros(grad_size, torch.float32) if self.grad is None else self.grad[self.span]
        is_master = dtype == torch.float32 or plan.is_frozen
        self.master = self.owned_weights if is_master else self._zeros(owned_size, torch.float32)

        self.unreduced_sum = self._zeros(1, torch.float32)
        """Of this rank's own gradient. Once reduced, a NaN is everywhere, and only this tells where it came from."""
        self.owned_grad_is_zero = False
        """Set by an update that has cleared it in passing."""
        self.operands: dict[int, Operand] = {}
        """By offset, the matrices as their GEMMs read them. They last while the working weights stay as they are."""
        self.added_to: set[int] = set()
        """The offsets of the matrices that have had a wgrad since `grad` was zero."""
        self._gather: Pending | None = None
        self._reduction: Pending | None = None
        self._replica_sum: Pending | None = None

    @property
    def has_replicas(self) -> bool:
        return self.replica.size > 1

    def own_part(self, owned: Tensor) -> Tensor:
        """Of a buffer shaped like `master`, this rank's `part`."""
        return owned[self.plan.part(self.replica.index)]

    def unique_pieces(self, owned: Tensor) -> Iterator[tuple[Param, Box, Tensor]]:
        """The boxes in a buffer shaped like `master` that only this rank saves. All ranks' cover the model once."""
        if self.plan.is_first_copy and len(owned):
            part = self.own_part(owned)
            for param, box, offset in self.plan.pieces(self.part):
                yield param, box, part[offset : offset + box.size].view(box.shape)

    def fill(self, owned: Tensor, read: Reader) -> None:
        """Fill a buffer shaped like `master`, reading only what this rank owns, a bounded band at a time."""
        for param, box, offset in self.plan.pieces(self.span) if len(owned) else ():
            target = owned[offset : offset + box.size].view(box.shape)
            for band in box.bands(_READ_ELEMENTS):
                target[band.within(box)].copy_(read(param.name, band))

    def publish_master(self) -> None:
        """Refresh the working weights after `master` has changed."""
        if self.master is not self.owned_weights:
            self.owned_weights.copy_(self.master)
        self.weights_changed()

    def weights_changed(self) -> None:
        """The other ranks' parts come with the next fetch."""
        self._gather = None
        self.operands.clear()

    def fetch_weights(self) -> Pending:
        if self._gather is None:
            if self.weights is None:
                self.weights = self.owned_weights.new_empty(self.plan.size)
            gathers = self.plan.zero > 0
            self._gather = (
                self._zero.all_gather(self.owned_weights, "weights", self.weights) if gathers else Pending(self.weights)
            )
        return self._gather

    def release_weights(self) -> None:
        if self.plan.zero == 3:
            self.weights = None
            self.weights_changed()

    def zero_grad(self) -> None:
        if not self.owned_grad_is_zero:
            (self.owned_grad if self.grad is None else self.grad).zero_()
        elif self.grad is not None and self.plan.zero:
            self.grad[: self.span.start].zero_()
            self.grad[self.span.stop :].zero_()
        self.unreduced_sum.zero_()
        self.added_to.clear()
        self.owned_grad_is_zero, self._replica_sum = False, None

    def open_grad(self) -> None:
        if self.grad is None:
            self.grad = self._zeros(self.plan.size, torch.float32)
            self.added_to.clear()

    def start_reduction(self) -> None:
        assert self.grad is not None
        self.finish_reduction()
        self._note_own_gradient(self.grad)
        if self.plan.zero >= 2:
            self._reduction, self.grad = self._zero.reduce_scatter(self.grad, "gradients"), None
        elif self.plan.zero == 1:
            self._reduction = self._zero.reduce_scatter(self.grad, "gradients", self.owned_grad)
        else:
            self.sum_over_replicas()

    def finish_reduction(self) -> None:
        if self._reduction is not None:
            reduced, self._reduction = self._reduction.wait(), None
            if self.plan.zero >= 2:
                self.owned_grad += reduced

    def sum_over_replicas(self) -> Pending:
        """Once a step, after the last reduction. If a replica group's sum follows, each rank takes only its part."""
        if self._replica_sum is None:
            self._replica_sum = (
                self.replica.reduce_scatter(self.owned_grad, "gradients", self.own_part(self.owned_grad))
                if self._replica_group
                else self.replica.all_reduce(self.owned_grad, "gradients")
            )
        return self._replica_sum

    def sum_over_replica_group(self) -> None:
        """After the sums over dp x cp. Each element is summed by one group, so its replicas agree bit for bit."""
        if self._replica_group:
            part = self._replica_group.all_reduce(self.own_part(self.owned_grad), "copies").wait()
            self.replica.all_gather(part, "gradients", self.owned_grad).wait()

    def unique_grad_squares(self) -> Tensor:
        return sum_of_squares(self.own_part(self.owned_grad)) * self.plan.is_first_copy

    def _note_own_gradient(self, grad: Tensor) -> None:
        if self.plan.parts > 1:
            self.unreduced_sum += grad[::_SAMPLE_STRIDE].sum()

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self._device)
