"""Pointwise functions become one kernel each on CUDA, and run as they are on CPU."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
# Every shape is a graph of its own. One run needs a few, but a process may hold many, and torch fails at the ninth.
_MOST_GRAPHS = 256


def compiles_on(device: torch.device) -> bool:
    return device.type == "cuda"


def fused(function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """`function` must hold no collective: compiling across one has given zero gradients with no error."""

    @functools.cache
    def compiled() -> Callable[Concatenate[Tensor, P], R]:
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
        return torch.compile(function, fullgraph=True, dynamic=False)

    @functools.wraps(function)
    def dispatch(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        inside_another = torch.compiler.is_compiling()
        chosen = compiled() if not inside_another and compiles_on(first.device) else function
        return chosen(first, *args, **kwargs)

    return dispatch
