"""Finding a layer's experts module and its router, and checking that the engine would compute what they do."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from meshwright.comm.group import Group
from meshwright.comm.ledger import Ledger
from meshwright.models.wrapped.anatomy import SparseKind
from meshwright.models.wrapped.experts import has_post_norm, matrix_names, routed_experts, weighted_sum_of_normed
from meshwright.models.wrapped.router import BIAS_NAMES, RouterCall
from meshwright.models.wrapped.specimen import CLOSE, distance
from meshwright.ops.routing import sum_copies
from meshwright.parallel.dispatch import Dispatch
from meshwright.spec.block import ExpertsCost, LinearCost


class _Seen(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@torch.no_grad()
def find_experts(layer: nn.Module, tokens: int, run: Callable[[], object]) -> SparseKind | None:
    """`run` calls the layer on that many tokens. None, unless it has one such module and the engine agrees with it."""
    modules = {name: each for name, each in layer.named_modules() if hasattr(each, "_apply_gate")}
    calls = _calls(layer, run) if len(modules) == 1 else []
    own = [call for call in calls if call.name in modules]
    if len(own) != 1 or len(own[0].args) != 3 or len(own[0].args[0]) != tokens:
        return None
    (name, (x, choice, weights), _, result), module = own[0], modules[own[0].name]
    names = [each + role for each in matrix_names(module) for role in ("", "_bias")[: 1 + bool(module.has_bias)]]
    others = [each for each, _ in module.named_parameters() if each not in names]
    count, (outputs, inputs) = len(up := getattr(module, names[0])), up.shape[1:][:: -1 if module.is_transposed else 1]
    if (others and not has_post_norm(module)) or choice.max() >= count:
        return None
    if distance(_on_the_engine(module, count, x, choice, weights), result) > CLOSE:
        return None
    up_name, down_name = ((f"{name}.{each}",) for each in matrix_names(module))
    down = LinearCost(getattr(module, "down_proj")[0].numel() // inputs, inputs, weights=down_name)  # noqa: B009
    cost = ExpertsCost(count, choice.shape[1], LinearCost(inputs, outputs, weights=up_name), down)
    params = tuple(f"{name}.{each}" for each in names)
    kind = SparseKind(name, params, cost, None, None, False, None, bool(module.is_transposed))

    earlier = calls[: [call.name for call in calls].index(name)]
    routers = (call for call in earlier if any(_is_the_choice(each, choice) for each in tree_leaves(call.result)))
    if (seen := next(routers, None)) is None:
        return kind
    (router := RouterCall(count)).run(layer.get_submodule(seen.name), *seen.args, **seen.kwargs)
    choosing = [
        n for n, places in enumerate(router.places) if router.widths[n] == count and _is_the_choice(places, choice)
    ]
    return kind._replace(
        router=seen.name,
        choosing_call=choosing[-1] if choosing else None,
        has_scores=(scores := router.take_scores()) is not None and len(scores) == tokens,
        bias=_find_bias(layer, name, count, run),
    )


def _calls(layer: nn.Module, run: Callable[[], object]) -> list[_Seen]:
    """Of all the layer's modules, in the order in which they return."""
    calls: list[_Seen] = []

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        # A caller may go on in place.
        calls.append(_Seen(name, args, kwargs, result.clone() if isinstance(result, Tensor) else result))

    with ExitStack() as hooks:
        for name, module in layer.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        run()
    return calls


def _on_the_engine(module: nn.Module, count: int, x: Tensor, choice: Tensor, weights: Tensor) -> Tensor:
    def weight(name: str) -> Any:
        return SimpleNamespace(value=getattr(module, name))

    experts, dispatch = (
        routed_experts(module, weight, False),
        Dispatch(Group("ep", [0], 0, None, Ledger()), count, choice),
    )
    if has_post_norm(module):
        copies = experts.forward(experts.send(x, torch.ones_like(weights), dispatch), dispatch)[0]
        return weighted_sum_of_normed(module, copies[dispatch.places.flatten()], choice, weights)
    return sum_copies(experts.forward(experts.send(x, weights, dispatch), dispatch)[0], dispatch.places)


def _is_the_choice(x: Any, choice: Tensor) -> bool:
    if not isinstance(x, Tensor) or x.is_floating_point() or x.numel() != choice.numel():
        return False
    return torch.equal(x.reshape(choice.shape).sort().values, choice.sort().values)


def _find_bias(layer: nn.Module, experts: str, count: int, run: Callable[[], object]) -> str | None:
    """The buffer that, with one large entry, sends every token to that expert."""
    for name, buffer in layer.named_buffers():
        path, _, key = name.rpartition(".")
        if key in BIAS_NAMES and buffer.numel() == count:
            pull = 100.0 * (torch.arange(count) == count - 1).view(buffer.shape)
            with patch.dict(layer.get_submodule(path)._buffers, {key: pull}):
                choice = next(call.args[1] for call in _calls(layer, run) if call.name == experts)
            if (choice == count - 1).any(1).all():
                return name
    return None
