"""Expert parallelism: a layer's routed experts, forward and backward, around their all-to-alls.

A copy's routing weight travels with it and is applied between the two GEMMs. The sum of a token's copies is then the
layer's result, and no expert's output is kept for the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.grouped_gemm import grouped_mm, grouped_wgrad
from meshwright.ops.routing import sum_copies
from meshwright.ops.swiglu import weighted_swiglu, weighted_swiglu_backward
from meshwright.parallel.block import DeferredWgrads
from meshwright.parallel.dispatch import Arriving, Dispatch, Wave, WayBack
from meshwright.parallel.lora import AdaptedWeight
from meshwright.parallel.weight import Weight


class Activation(NamedTuple):
    """A pair of functions like the two of the default."""

    forward: Callable[[Tensor, Tensor], Tensor] = weighted_swiglu
    backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = weighted_swiglu_backward


@dataclass(frozen=True)
class GroupedLinear:
    weight: Weight
    """[experts, outputs, inputs] or, transposed, [experts, inputs, outputs]."""
    bias: Weight | None = None
    is_transposed: bool = False

    @cached_property
    def _low_rank(self) -> "_LowRank | None":
        if not isinstance(self.weight, AdaptedWeight):
            return None
        return _LowRank(GroupedLinear(self.weight.a), GroupedLinear(self.weight.factors[0].b), self.weight.scale)

    def fprop(self, x: Tensor, wave: Wave, bias_scale: Tensor | None = None) -> Tensor:
        matrices = self.weight.value[wave.experts]
        y = grouped_mm(x, matrices if self.is_transposed else matrices.mT, wave.groups)
        if low := self._low_rank:
            y += low.b.fprop(low.a.fprop(x, wave).mul_(low.scale), wave)
        if self.bias:
            y += self.bias_rows(wave) if bias_scale is None else self.bias_rows(wave) * bias_scale[:, None]
        return y

    def dgrad(self, dy: Tensor, wave: Wave) -> Tensor:
        matrices = self.weight.value[wave.experts]
        dx = grouped_mm(dy, matrices.mT if self.is_transposed else matrices, wave.groups)
        if low := self._low_rank:
            dx += low.a.dgrad(low.b.dgrad(dy, wave).mul_(low.scale), wave)
        return dx

    def wgrad(self, dy: Tensor, x: Tensor, wave: Wave, bias_scale: Tensor | None = None) -> None:
        if not self.weight.is_frozen:
            grouped_wgrad(self.weight.grad[wave.experts], *((x, dy) if self.is_transposed else (dy, x)), wave.groups)
        if low := self._low_rank:
            low.a.wgrad(low.b.dgrad(dy, wave).mul_(low.scale), x, wave)
            low.b.wgrad(dy, low.a.fprop(x, wave).mul_(low.scale), wave)
        if self.bias and not self.bias.is_frozen:
            scaled, grad = dy if bias_scale is None else dy * bias_scale[:, None], self.bias.grad[wave.experts]
            for expert, rows in wave.groups.filled():
                grad[expert].add_(scaled[rows].sum(0, dtype=torch.float32))

    def bias_rows(self, wave: Wave) -> Tensor:
        assert self.bias is not None
        biases = self.bias.value[wave.experts]
        return torch.cat([bias.expand(size, -1) for bias, size in zip(biases, wave.groups.sizes, strict=True)])


class _LowRank(NamedTuple):
    """Each expert's own adapter."""

    a: GroupedLinear
    b: GroupedLinear
    scale: float


class Sent(NamedTuple):
    """By wave."""

    weights: list[Arriving]
    rows: list[Arriving]


class WaveSaved(NamedTuple):
    weights: Tensor
    rows: Tensor | None
    projected: Tensor


@dataclass(frozen=True)
class RoutedExperts:
    up: GroupedLinear
    down: GroupedLinear
    selective_recompute: bool
    """Then the copies of the tokens, which are most of what is kept, travel again for their wgrad."""
    activation: Activation = Activation()  # noqa: RUF009

    def send(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Sent:
        """Whatever the caller does before `forward` overlaps with the all-to-all."""
        return Sent(dispatch.send_choices(weights.flatten(), "routing weights"), dispatch.send_tokens(x, "tokens"))

    def forward(self, sent: Sent, dispatch: Dispatch) -> tuple[Tensor, list[WaveSaved]]:
        """The weighted result of each copy, at the dispatch's `places`."""
        results, saved = dispatch.way_back("results"), []
        for wave in dispatch.waves:
            saved.append(own := self._project(sent, wave))
            results.send(wave, self.down.fprop(self.activation.forward(own.projected, own.weights), wave, own.weights))
        return results.wait(), saved

    def recompute(self, sent: Sent, dispatch: Dispatch) -> list[WaveSaved]:
        """The backward pass needs neither the last GEMM nor the way back."""
        return [self._project(sent, wave) for wave in dispatch.waves]

    def _project(self, sent: Sent, wave: Wave) -> WaveSaved:
        weights, rows = sent.weights.pop(0)(), sent.rows.pop(0)()
        return WaveSaved(weights, None if self.selective_recompute else rows, self.up.fprop(rows, wave))

    def backward(
        self, dy: list[Arriving], x: Tensor, dispatch: Dispatch, saved: list[WaveSaved], deferred: DeferredWgrads | None
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of the routing weights, from those of the copies' results."""
        again = dispatch.send_tokens(x, "tokens again") if self.selective_recompute else []
        dweights, dx = dispatch.way_back("routing weights' gradients"), dispatch.way_back("tokens' gradients")
        for wave in dispatch.waves:
            # The wgrads run while the input's gradient travels.
            wgrads = self._dgrads(dy.pop(0)(), again, wave, saved.pop(0), dweights, dx)
            wgrads() if deferred is None else deferred.append(wgrads)
            del wgrads
        return sum_copies(dx.wait(), dispatch.places), dweights.wait()[dispatch.places]

    def _dgrads(
        self, dy: Tensor, again: list[Arriving], wave: Wave, saved: WaveSaved, dweights: WayBack, dx: WayBack
    ) -> Callable[[], None]:
        weights, rows, projected = saved
        del saved
        dprojected, dweight, mixed = self.activation.backward(self.down.dgrad(dy, wave), projected, weights)
        del projected
        if self.down.bias:
            dweight += (dy.float() * self.down.bias_rows(wave)).sum(1)
        dweights.send(wave, dweight)
        dx.send(wave, self.up.dgrad(dprojected, wave))
        return partial(self._wgrads, wave, dy, mixed, weights, dprojected, again.pop(0)() if rows is None else rows)

    def _wgrads(self, wave: Wave, dy: Tensor, mixed: Tensor, weights: Tensor, dprojected: Tensor, x: Tensor) -> None:
        self.down.wgrad(dy, mixed, wave, weights)
        self.up.wgrad(dprojected, x, wave)
