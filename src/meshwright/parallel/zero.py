"""Data parallelism with ZeRO: when each bucket is gathered, reduced and freed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.mesh import Mesh
from meshwright.parallel.bucket import Bucket, Reader
from meshwright.parallel.weight import Segment, Weight
from meshwright.spec.buckets import BucketPlan


class Visit(NamedTuple):
    """One block at work on one micro-batch, and what of its parameters it touches."""

    block: int
    reads_weights: bool
    adds_to_vectors: bool
    adds_to_matrices: bool


class ShardedParameters:
    def __init__(self, plans: Sequence[BucketPlan], mesh: Mesh, dtype: torch.dtype) -> None:
        self._mesh = mesh
        self.buckets = [Bucket(plan, mesh, dtype) for plan in plans]
        self.trained = [bucket for bucket in self.buckets if not bucket.plan.is_frozen]
        self._buckets_of: dict[int, list[Bucket]] = defaultdict(list)
        self.segments: dict[str, Segment] = {}
        for bucket in self.buckets:
            for block in bucket.plan.blocks:
                self._buckets_of[block].append(bucket)
            for param, offset in zip(bucket.plan.params, bucket.plan.offsets, strict=False):
                self.segments[param.name] = Segment(bucket, offset, param.held_shape or (1,))
        self._visits: Sequence[Visit] = ()
        self._position = 0
        self._last_addition: dict[Bucket, int] = {}
        self._reducing: list[Bucket] = []

    def weight(self, *names: str) -> Weight:
        return Weight([self.segments[name] for name in names])

    def load(self, read: Reader) -> None:
        for bucket in self.buckets:
            bucket.fill(bucket.master, read)
            bucket.publish_master()

    def begin_step(self, visits: Sequence[Visit]) -> None:
        """Knowing the step's visits in advance tells what to prefetch, and when a gradient is complete."""
        self._visits, self._position = visits, 0
        last_position = {visit: position for position, visit in enumerate(visits)}
        self._last_addition = {
            bucket: position
            for visit, position in sorted(last_position.items(), key=lambda item: item[1])
            for bucket in self._added_to(visit)
        }
        for bucket in self.buckets:
            if bucket in self._last_addition:
                bucket.zero_grad()
            if bucket.plan.zero < 3:
                bucket.fetch_weights()

    @contextmanager
    def visit(self, visit: Visit) -> Iterator[None]:
        position = self._position
        assert visit == self._visits[position], "the step strayed from the visits that it announced"
        read, added_to = self._read_by(visit), self._added_to(visit)
        upcoming = self._read_by(self._visits[position + 1]) if position + 1 < len(self._visits) else []
        for bucket in read + upcoming:
            bucket.fetch_weights()
        for bucket in read:
            bucket.fetch_weights().wait()
        for bucket in added_to:
            bucket.open_grad()
        yield
        # Wait for the previous block's reduce-scatter, then free its unsharded gradient.
        while self._reducing:
            bucket = self._reducing.pop()
            bucket.finish_reduction()
            if self._last_addition[bucket] < position:
                bucket.sum_over_replicas()
        self._start_reductions(added_to)
        for bucket in read:
            if bucket not in upcoming:
                bucket.release_weights()
        self._position += 1

    def _read_by(self, visit: Visit) -> list[Bucket]:
        return self._buckets_of[visit.block] if visit.reads_weights else []

    def _added_to(self, visit: Visit) -> list[Bucket]:
        buckets = (bucket for bucket in self._buckets_of[visit.block] if not bucket.plan.is_frozen)
        return [b for b in buckets if (visit.adds_to_vectors if b.plan.holds_vectors else visit.adds_to_matrices)]

    def _start_reductions(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            if bucket.plan.zero >= 2 or self._last_addition[bucket] == self._position:
                bucket.start_reduction()
                if bucket.plan.zero >= 2 or (bucket.plan.zero and bucket.has_replicas):
                    self._reducing.append(bucket)

    def finish_reduction(self) -> None:
        self._reducing.clear()
        for bucket in self.trained:
            bucket.finish_reduction()
            bucket.sum_over_replicas()
        for bucket in self.trained:
            bucket.sum_over_replicas().wait()
        # All ranks take the groups in one order, so that none waits for another in a circle.
        for bucket in sorted(self.trained, key=lambda bucket: bucket.plan.replicated_over or ""):
            bucket.sum_over_replica_group()

    def grad_norm(self) -> Tensor:
        """Of the whole model, and equal on all ranks."""
        nothing = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        squares = torch.stack([bucket.unique_grad_squares() for bucket in self.trained] or [nothing]).sum()
        return self._mesh.world.all_reduce(squares, "norm").wait().sqrt()
