"""A weight with LoRA's adapters. Its factors' gradients take the place of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from meshwright.ops.gemm import PLAIN, Gemm, Operand, plain
from meshwright.ops.linear import LowRank, Multiplier
from meshwright.parallel.weight import Segment, Weight
from meshwright.parallel.zero import ShardedParameters
from meshwright.spec.tuning import Adapter, Tuning


class Factor(NamedTuple):
    """One B, with its place in the stacked weight and in the stacked As."""

    b: Weight
    rows: slice
    ranks: slice


class AdaptedWeight(Weight):
    """Stacked weights have their As stacked and their Bs on a block diagonal, so that each side is one GEMM."""

    def __init__(
        self, segments: Sequence[Segment], a: Weight, factors: Sequence[Factor], scale: float, is_transposed: bool
    ) -> None:
        super().__init__(segments)
        self.a, self.factors, self.scale, self._is_transposed = a, factors, scale, is_transposed
        self._outputs = segments[0].shape[1] if is_transposed else sum(segment.shape[0] for segment in segments)

    def multiplier(self, gemm: Gemm) -> Multiplier:
        return Multiplier(gemm, self.value.t() if self._is_transposed else self.value, self._low_rank())

    def add_wgrad(self, dy: Operand, x: Operand, gemm: Gemm) -> None:
        super().add_wgrad(dy, x, gemm)
        a, b, scale = self._low_rank()
        self.a.add_wgrad(PLAIN.dgrad(dy, b).mul_(scale), x, PLAIN)
        projected = PLAIN.fprop(x, a).mul_(scale)
        for own, rows, ranks in self.factors:
            own.add_wgrad(plain(dy)[:, rows], projected[:, ranks], PLAIN)

    def fp32_value(self) -> Tensor:
        a, b, scale = self._low_rank()
        return self.value.float().addmm(b.float(), a.float(), alpha=scale)

    def add_grad(self, update: Tensor, scale: float = 1.0) -> None:
        """From the gradient of `fp32_value`."""
        super().add_grad(update, scale)
        a, b, own_scale = self._low_rank()
        self.a.add_grad(b.float().t() @ update, scale * own_scale)
        for own, rows, ranks in self.factors:
            own.add_grad(update[rows] @ a[ranks].float().t(), scale * own_scale)

    def _low_rank(self) -> LowRank:
        a, (first, *others) = self.a.value, self.factors
        if not others and first.rows == slice(0, self._outputs):
            return LowRank(a, first.b.value, self.scale)
        b = a.new_zeros(self._outputs, len(a))
        for own, rows, ranks in self.factors:
            b[rows, ranks] = own.value
        return LowRank(a, b, self.scale)


def adapted_weight(
    parameters: ShardedParameters, names: Sequence[str], adapters: Sequence[Adapter], tuning: Tuning
) -> AdaptedWeight:
    """`adapters` are in the order of `names`, some of which may have none."""
    segments, factors = [parameters.segments[name] for name in names], []
    for number, adapter in enumerate(adapters):
        for weight, b in zip(adapter.weights, adapter.bs, strict=True):
            first = sum(segment.shape[0] for segment in segments[: names.index(weight)])
            rows = slice(first, first + parameters.segments[b].shape[0])
            factors.append(Factor(parameters.weight(b), rows, slice(number * tuning.rank, (number + 1) * tuning.rank)))
    a = parameters.weight(*(adapter.a for adapter in adapters))
    return AdaptedWeight(segments, a, factors, tuning.scale, adapters[0].is_transposed)
