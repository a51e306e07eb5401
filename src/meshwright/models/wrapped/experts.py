"""transformers' common experts module on the engine's dispatch and grouped GEMMs, and under its balancing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from meshwright.models.wrapped.anatomy import SparseKind
from meshwright.models.wrapped.router import RouterCall
from meshwright.ops.gemm import pad_rows
from meshwright.ops.routing import sum_copies
from meshwright.parallel.autograd import AllGather, current_frame
from meshwright.parallel.block import MicroBatch, Rank
from meshwright.parallel.dispatch import Dispatch
from meshwright.parallel.experts import Activation, GroupedLinear, RoutedExperts, WaveSaved
from meshwright.parallel.routing import Routed, Routing
from meshwright.parallel.weight import Weight


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def has_post_norm(module: nn.Module) -> bool:
    return bool(getattr(module, "has_post_expert_norm", False))


def routed_experts(module: Any, weight: Callable[[str], Weight], selective_recompute: bool) -> RoutedExperts:
    """What the module computes up to any norm of each expert's output. `weight` takes its parameters' own names."""
    up, down = (
        GroupedLinear(weight(name), weight(f"{name}_bias") if module.has_bias else None, module.is_transposed)
        for name in matrix_names(module)
    )
    is_silu = type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    if module.has_gate and is_silu and module._apply_gate.__name__ == "_default_apply_gate":
        return RoutedExperts(up, down, selective_recompute)
    function = module._apply_gate if module.has_gate else module.act_fn
    activation = Activation(partial(_weighted, function), partial(_weighted_backward, function))
    return RoutedExperts(up, down, selective_recompute, activation)


def _weighted(function: Callable[[Tensor], Tensor], projected: Tensor, weights: Tensor) -> Tensor:
    return (function(projected) * weights[:, None]).to(projected.dtype)


def _weighted_backward(
    function: Callable[[Tensor], Tensor], dy: Tensor, projected: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.enable_grad():
        leaves = projected.detach().requires_grad_(), weights.detach().requires_grad_()
        y = _weighted(function, *leaves)
    dprojected, dweights = torch.autograd.grad(y, leaves, dy)
    return dprojected, dweights, y.detach()


def weighted_sum_of_normed(module: Any, copies: Tensor, choice: Tensor, weights: Tensor) -> Tensor:
    """For a module with a norm after each expert. `copies` has a row for each choice."""
    normed = module._apply_post_expert_norm(copies, choice.flatten())
    return (normed.unflatten(0, choice.shape) * weights[:, :, None]).sum(1).to(copies.dtype)  # type: ignore[no-any-return]


@dataclass
class SparseCall:
    """One micro-batch in a sparse layer. Recomputation goes through it again."""

    batch: MicroBatch
    router: RouterCall
    keeps_result: bool
    routed: Routed | None = None
    result: tuple[Tensor, list[WaveSaved]] | None = None


class AdoptedExperts:
    """It takes the place of the `forward` of a layer's router and of its experts module."""

    def __init__(self, layer: nn.Module, kind: SparseKind, rank: Rank, index: int) -> None:
        self._kind, self._index, self._dtype, self._tp = kind, index, rank.dtype, rank.mesh.tp.size
        self.routing, self._module = rank.shared(Routing), layer.get_submodule(kind.module)
        self._is_selective, prefix = rank.mesh.layout.recompute == "selective", rank.model.prefix(index) + kind.module
        self.experts = routed_experts(self._module, lambda name: rank.weight(f"{prefix}.{name}"), self._is_selective)
        self.sums_copies = not has_post_norm(self._module)
        self.call: SparseCall | None = None
        # Their work depends on the tokens, so the compiler takes only what lies around them.
        self._module.forward = torch.compiler.disable(self._run_experts)
        if kind.router:
            router = layer.get_submodule(kind.router)
            router.forward = torch.compiler.disable(lambda *args, **kwargs: self._run_router(router, args, kwargs))
        if kind.bias:
            path, _, name = kind.bias.rpartition(".")
            owner = layer.get_submodule(path)
            owner._buffers[name] = self.routing.bias_of(index).view(owner.get_buffer(name).shape)

    def new_call(self, batch: MicroBatch, is_check: bool = False) -> SparseCall:
        def choose(values: Tensor, scores: Callable[[], Tensor]) -> Tensor:
            return self.routing.choose(self._index, batch, values, None if self._kind.bias else scores)

        router = RouterCall(self._kind.cost.total, self._kind.choosing_call, choose)
        return SparseCall(batch, router, self._is_selective and batch.step is not None and not is_check)

    def _run_router(self, router: nn.Module, args: Any, kwargs: Any) -> Any:
        assert self.call is not None
        return self.call.router.run(router, *args, **kwargs)

    def _run_experts(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        assert self.call is not None
        call, own, share, tokens = self.call, self.routing.own, self.routing.share, len(hidden_states)
        call.routed = call.routed or self.routing.route(self._index, call.batch, own(top_k_index).contiguous())
        x, weights, scores = own(hidden_states).to(self._dtype), own(top_k_weights).float(), call.router.take_scores()
        scores = own(scores) if scores is not None and call.routed.sequence_loads else None
        y = _Experts.apply(x, weights if self.sums_copies else torch.ones_like(weights), scores, self, call)
        if not self.sums_copies:
            y = weighted_sum_of_normed(self._module, y, call.routed.dispatch.choice, weights)
        if share.is_split:
            y = AllGather.apply(pad_rows(y, share.stream_rows(tokens)), "tp", self._tp).flatten(0, 1)[:tokens]
        return y.to(hidden_states.dtype)  # type: ignore[no-any-return]


class _Experts(Function):
    """The wgrads go straight into the bucket. The scores come along to receive the gradient of the balance loss."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, scores: Tensor | None, owner: AdoptedExperts, call: SparseCall
    ) -> Tensor:
        assert call.routed is not None
        dispatch: Dispatch = call.routed.dispatch
        ctx.save_for_backward(x, scores)
        ctx.owner, ctx.routed, ctx.batch = owner, call.routed, call.batch
        if call.result:
            (y, ctx.waves), call.result = call.result, None
            return y
        sent = owner.experts.send(x.detach(), weights.detach(), dispatch)
        copies, ctx.waves = owner.experts.forward(sent, dispatch)
        y = sum_copies(copies, dispatch.places) if owner.sums_copies else copies[dispatch.places.flatten()]
        # The module may change the result in place.
        call.result = (y.clone(), ctx.waves) if call.keeps_result else None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, scores), owner, dispatch = ctx.saved_tensors, ctx.owner, ctx.routed.dispatch
        send = dispatch.send_tokens if owner.sums_copies else dispatch.send_choices
        arriving = send(dy.contiguous(), "results' gradients")
        dx, dweights = owner.experts.backward(arriving, x.detach(), dispatch, ctx.waves, current_frame().deferred)
        return dx, dweights, owner.routing.balance_gradient(ctx.routed, ctx.batch, lambda: scores), None, None
