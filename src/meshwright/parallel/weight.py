"""A block's handle on its parameters, wherever ZeRO keeps them at the moment."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.gemm import Gemm, Operand
from meshwright.ops.linear import Multiplier
from meshwright.parallel.bucket import Bucket


class Segment(NamedTuple):
    bucket: Bucket
    offset: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.offset + torch.Size(self.shape).numel()

    def view(self, flat: Tensor | None) -> Tensor:
        assert flat is not None, "a block may touch its parameters only while it is visited"
        return flat[self.offset : self.stop].view(self.shape)


class Weight:
    """One or more parameters, stacked along dim 0. Neighbours in a bucket are stacked without a copy."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = [segments[0]]
        for segment in segments[1:]:
            last = self._segments[-1]
            if segment.bucket is last.bucket and segment.offset == last.stop:
                self._segments[-1] = last._replace(shape=(last.shape[0] + segment.shape[0], *last.shape[1:]))
            else:
                self._segments.append(segment)

    @property
    def value(self) -> Tensor:
        views = [segment.view(segment.bucket.weights) for segment in self._segments]
        return views[0] if len(views) == 1 else torch.cat(views)

    @property
    def like(self) -> Tensor:
        """Some tensor of the value's dtype and device."""
        return self._segments[0].bucket.owned_weights

    @property
    def grad(self) -> Tensor:
        (segment,) = self._segments
        return segment.view(segment.bucket.grad)

    @property
    def is_frozen(self) -> bool:
        return all(segment.bucket.plan.is_frozen for segment in self._segments)

    def fp32_value(self) -> Tensor:
        """For a narrow matrix that is multiplied in fp32."""
        return self.value.float()

    def add_grad(self, update: Tensor, scale: float = 1.0) -> None:
        for rows, segment in self._stacked():
            segment.view(segment.bucket.grad).add_(update[rows], alpha=scale)
            segment.bucket.added_to.add(segment.offset)

    def multiplier(self, gemm: Gemm) -> Multiplier:
        """The value as `gemm` reads it. An fp8 cast is made once, and serves until the weights change or go."""
        bucket, offset, _ = next((segment for _, segment in self._stacked()), self._segments[0])
        if offset in bucket.operands:
            return Multiplier(gemm, bucket.operands[offset])
        value = self.value
        if (operand := gemm.prepare(value)) is not value:
            bucket.operands[offset] = operand
        return Multiplier(gemm, operand)

    def add_wgrad(self, dy: Operand, x: Operand, gemm: Gemm) -> None:
        """For y = x @ value.T."""
        for rows, segment in self._stacked():
            bucket = segment.bucket
            gemm.wgrad(segment.view(bucket.grad), dy, x, rows, is_zero=segment.offset not in bucket.added_to)
            bucket.added_to.add(segment.offset)

    def _stacked(self) -> Iterator[tuple[slice, Segment]]:
        """Each segment that is trained, with its rows of the stack."""
        row = 0
        for segment in self._segments:
            if not segment.bucket.plan.is_frozen:
                yield slice(row, row + segment.shape[0]), segment
            row += segment.shape[0]
