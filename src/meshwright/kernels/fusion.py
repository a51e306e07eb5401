"""Fused functions: pointwise work and reductions that Inductor turns into one or a few kernels."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from meshwright.kernels.choice import CHOICE
from meshwright.kernels.traced import traced

P = ParamSpec("P")
R = TypeVar("R")
Interceptor = Callable[[str, Callable[..., Any], Callable[..., Any]], Callable[..., Any]]
"""From a function's name, its plain form and its compiled form, to what is called."""

# Every shape is a graph of its own. One run needs a few, but a process may hold many, and torch fails at the ninth.
_MOST_GRAPHS = 256
_INDUCTOR_OPTIONS: dict[str, Any] = {
    # The static launcher holds the GIL while a full queue blocks it, which stops a healthy rank's heartbeat.
    "use_static_cuda_launcher": False,
}
_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@functools.cache
def compiled_form(function: Callable[P, R], on_cpu: bool) -> Callable[P, R]:
    if on_cpu:
        return traced(function)
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    return torch.compile(function, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)


def fused(function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """`function` must hold no collective: compiling across one has given zero gradients with no error."""
    name = function.__name__

    @functools.wraps(function)
    def dispatch(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or not CHOICE.compiles_on(first.device):
            return function(first, *args, **kwargs)
        if not CHOICE.allows(name):
            # The fused functions inside it have not been checked on their own.
            with CHOICE.only_plain_torch():
                return function(first, *args, **kwargs)
        intercept, compiled = _interceptor.get(), compiled_form(function, first.is_cpu)
        chosen: Callable[..., R] = intercept(name, function, compiled) if intercept else compiled
        return chosen(first, *args, **kwargs)

    return dispatch


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Inside, every call of a compiled function goes through `interceptor`."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)
