"""A trial of which linear layers of a wrapped module can take an adapter."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from meshwright.models.wrapped.axes import cut_of
from meshwright.models.wrapped.cut import call_layer
from meshwright.models.wrapped.specimen import CLOSE, distance, on_one_rank, random_inputs, random_weights
from meshwright.spec.tuning import Adapter

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped

_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""Their fused kernels read the weight of `out_proj` directly, so peft refuses an adapter there."""


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def plain_linears(model: "Wrapped", index: int) -> tuple[Adapter, ...]:
    """Those of that layer whose weights it uses by calling them, and in no other way that would pass an adapter by."""
    cut, kind, prefix = cut_of(model), model.anatomy.layers[index], model.prefix(index + 1)
    # A matrix that no gradient reaches has the rule "adam".
    layer, used = cut.layers[index], {member.name for member in kind.members if member.rule != "adam"}
    if json.loads(model.origin.config).get("model_type") in _MAMBAS:
        used = {name for name in used if not name.endswith(".out_proj.weight")}
    routers = ["router", *([kind.sparse.router] if kind.sparse and kind.sparse.router else [])]
    modules = {
        name: module
        for name, module in layer.named_modules()
        if f"{name}.weight" in used and not any(f".{router}." in f".{name}." for router in routers)
    }
    weights = random_weights(cut, [prefix + member.name for member in kind.members])
    if kind.sparse:
        layer.get_submodule(kind.sparse.module).forward = lambda x, choice, shares: x * shares.sum(1, keepdim=True)
    # Some modules rescale their weights for inference.
    cut.module.train()
    with torch.no_grad(), on_one_rank():
        x, calls = cut.prologue(random_inputs(model.vocab))
    with cut.bound({name: weight.requires_grad_(False) for name, weight in weights.items()}), on_one_rank():
        if not (modules := {name: module for name, module in modules.items() if _is_linear(module)}):
            return ()
        watched = [weights[f"{prefix}{name}.weight"].requires_grad_() for name in modules]
        for module, weight in zip(modules.values(), watched, strict=True):
            module.forward = partial(_without_gradient, weight, module.forward)
        with torch.enable_grad():
            y = call_layer(layer, torch.ones_like(x, requires_grad=True), calls[index])
            grads = torch.autograd.grad(y.sum(), watched, allow_unused=True)
    plain = (name for name, grad in zip(modules, grads, strict=True) if grad is None)
    return tuple(Adapter(name, (f"{name}.weight",), is_conv1d(modules[name])) for name in plain)


def _is_linear(module: Any) -> bool:
    """A subclass, such as Falcon's, counts if it computes what nn.Linear does."""
    if type(module) is nn.Linear or is_conv1d(module):
        return True
    if not isinstance(module, nn.Linear):
        return False
    x = torch.randn(2, 3, module.weight.shape[1], generator=torch.Generator().manual_seed(0))
    try:
        return distance(module(x), functional.linear(x, module.weight, module.bias)) <= CLOSE
    except Exception:  # It is not our code, and takes or gives something else.
        return False


def _without_gradient(weight: Tensor, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    weight.requires_grad_(False)
    y = forward(*args, **kwargs)
    weight.requires_grad_()
    return y
