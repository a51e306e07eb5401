"""A trial of which linear layers of a wrapped module can take an adapter."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from meshwright.models.wrapped.axes import cut_of
from meshwright.models.wrapped.cut import call_layer
from meshwright.models.wrapped.specimen import on_one_rank, random_inputs, random_weights
from meshwright.spec.tuning import Adapter

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def plain_linears(model: "Wrapped", index: int) -> tuple[Adapter, ...]:
    """Those of that layer whose weights it uses only by calling them. Any other use would pass an adapter by."""
    cut, kind, prefix = cut_of(model), model.anatomy.layers[index], model.prefix(index + 1)
    layer, members = cut.layers[index], {member.name for member in kind.members}
    modules = {
        name: module
        for name, module in layer.named_modules()
        if f"{name}.weight" in members and (name in kind.linears or is_conv1d(module))
    }
    if not modules:
        return ()
    weights = {name: w.detach() for name, w in random_weights(cut, [prefix + name for name in members]).items()}
    watched = [weights[f"{prefix}{name}.weight"].requires_grad_() for name in modules]
    for module in modules.values():
        module.forward = partial(_without_gradient, module, module.forward)
    if kind.sparse:
        layer.get_submodule(kind.sparse.module).forward = lambda x, choice, shares: x * shares.sum(1, keepdim=True)
    with torch.no_grad():
        x, calls = cut.prologue(random_inputs(model.vocab))
    with cut.bound(weights), on_one_rank(), torch.enable_grad():
        y = call_layer(layer, torch.ones_like(x, requires_grad=True), calls[index])
        grads = torch.autograd.grad(y.sum(), watched, allow_unused=True)
    plain = (name for name, grad in zip(modules, grads, strict=True) if grad is None)
    return tuple(Adapter(name, (f"{name}.weight",), is_conv1d(modules[name])) for name in plain)


def _without_gradient(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    weight = module._parameters["weight"]
    assert weight is not None
    weight.requires_grad_(False)
    y = forward(x)
    weight.requires_grad_()
    return y
