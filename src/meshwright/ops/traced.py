"""Functions that Inductor compiles for the CPU without Dynamo around them, and that a later process loads again.

On a CPU nothing hides the host's time, and entering Dynamo takes longer than many a kernel.
"""

import functools
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_structure, tree_unflatten

from meshwright.ops.choice import processor

_Graph = tuple[Callable[..., Sequence[Tensor | None]], TreeSpec]


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function must depend on its arguments alone, and they may be nested one deep in tuples."""
    graphs: dict[tuple[Any, ...], _Graph] = {}

    def call(*args: Any) -> Any:
        leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, tuple) else (arg,))]
        key = tuple([(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if key not in graphs:
            path = _cache_path(function, key)
            graphs[key] = (path and _load(path)) or _compile(function, args, tensors, path)
        graph, structure = graphs[key]
        return tree_unflatten(graph(*tensors), structure)

    return call


def _cache_path(function: Callable[..., Any], key: tuple[Any, ...]) -> Path | None:
    """In Inductor's own cache, whose keys need the trace that takes most of the time. Only for this package's code."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    if not function.__module__.startswith(f"{__package__}.") or torch._inductor.config.force_disable_caches:
        return None
    call = function.__module__, function.__qualname__, key, torch.get_num_threads()
    return Path(cache_dir(), "meshwright", xxhash.xxh3_128_hexdigest(ascii((call, _toolchain())).encode()))


@functools.cache
def _toolchain() -> tuple[object, ...]:
    source = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("TORCHINDUCTOR_", "ATEN_", "CXX")))
    return source, torch.__version__, torch.version.git_version, sorted(processor()), settings


def _load(path: Path) -> _Graph | None:
    from torch._inductor.standalone_compile import CompiledArtifact

    # Whatever is absent or stale is compiled again.
    with suppress(Exception):
        structure = tree_structure(pickle.loads(path.with_suffix(".results").read_bytes()))
        return CompiledArtifact.load(path=str(path)), structure
    return None


def _compile(function: Callable[..., Any], args: tuple[Any, ...], tensors: list[Tensor], path: Path | None) -> _Graph:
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
    compiled = torch._inductor.standalone_compile(graph, [*examples], dynamic_shapes="from_example_inputs")
    if path:
        # A cache that cannot take it costs the next process time, and nothing else.
        with suppress(OSError, RuntimeError):
            path.parent.mkdir(exist_ok=True)
            compiled.save(path=str(path))
            results = tree_unflatten([0] * structures[0].num_leaves, structures[0])
            path.with_suffix(".results").write_bytes(pickle.dumps(results))
    return compiled, structures[0]
