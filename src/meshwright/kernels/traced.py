"""A function compiled by Inductor without Dynamo around it, for the CPU.

There nothing hides the host's time, and entering Dynamo takes longer than many a kernel. The function must depend on
its arguments alone, and they may be nested one deep in tuples.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

_Graph = tuple[Callable[..., Sequence[Tensor | None]], TreeSpec]


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    graphs: dict[tuple[Any, ...], _Graph] = {}

    def call(*args: Any) -> Any:
        leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, tuple) else (arg,))]
        key = tuple([(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if key not in graphs:
            graphs[key] = _compile(function, args, tensors)
        graph, structure = graphs[key]
        return tree_unflatten(graph(*tensors), structure)

    return call


def _compile(function: Callable[..., Any], args: tuple[Any, ...], tensors: list[Tensor]) -> _Graph:
    from torch._inductor import compile as compile_graph
    from torch.fx.experimental.proxy_tensor import make_fx

    structures = []

    def flat(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        results, structure = tree_flatten(function(*tree_map_only(Tensor, lambda _: next(given), args)))
        structures.append(structure)
        return results

    # New tensors, so that two arguments which happen to be one in this call are not taken for one in all.
    examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in tensors]
    # As torch.export does, so that `torch.compiler.is_compiling` says yes.
    torch.compiler._is_compiling_flag = True
    try:
        graph = make_fx(flat, tracing_mode="fake")(*examples)
    finally:
        torch.compiler._is_compiling_flag = False
    return compile_graph(graph, [*examples]), structures[0]
