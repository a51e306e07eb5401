"""Fused functions: pointwise work and reductions that Inductor turns into one or a few kernels."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from meshwright.ops.choice import CHOICE
from meshwright.ops.traced import traced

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
_TAKE_ANY_ROWS: set[Callable[..., Any]] = set()
_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@functools.cache
def compiled_form(function: Callable[P, R], on_cpu: bool) -> Callable[P, R]:
    if on_cpu and function not in _TAKE_ANY_ROWS:
        return traced(function)
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)

    def with_dynamic_rows(*args: Any) -> R:
        for tensor in args:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # Dynamo would make a graph of its own for no row and for one.
        return (compiled if len(args[0]) > 1 else function)(*args)  # type: ignore[call-arg]

    return with_dynamic_rows if function in _TAKE_ANY_ROWS else compiled  # type: ignore[return-value]


@functools.cache
def compile_with_autograd(function: Callable[P, R]) -> Callable[P, R]:
    """For a wrapped module's layers. Their collectives are opaque operators, which the compiler cannot misplace."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    return torch.compile(function, dynamic=False, options=_INDUCTOR_OPTIONS)


def current_interceptor() -> Interceptor | None:
    return _interceptor.get()


def fused(function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """`function` must hold no collective: compiling across one has given zero gradients with no error."""
    name = function.__name__

    @functools.wraps(function)
    def dispatch(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or not CHOICE.compiles_on(first.device) or not first.numel():
            return function(first, *args, **kwargs)
        if not CHOICE.allows(name):
            # The fused functions inside it have not been checked on their own.
            with CHOICE.only_plain_torch():
                return function(first, *args, **kwargs)
        intercept, compiled = _interceptor.get(), compiled_form(function, first.is_cpu)
        chosen: Callable[..., R] = intercept(name, function, compiled) if intercept else compiled
        return chosen(first, *args, **kwargs)

    return dispatch


def fused_for_any_rows(function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    """For tensors whose common number of rows depends on the routing. One kernel serves for every number."""
    _TAKE_ANY_ROWS.add(function)
    return fused(function)


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Inside, every call of a compiled function goes through `interceptor`."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)
