"""CUDA graphs and compiled functions. A capture has no effect, and a replay runs no Python but the kernels."""

import threading
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from tests.card.streams import current_stream, on_stream
from tests.card.tensors import as_it_really_is, is_on_card, run_kernel, state, tensors_in, wait_for_card


class Graph:
    def __init__(self):
        self._kernels, self._overwritten = [], []

    def _record(self, call, result, reads, written, made):
        self._kernels.append((call, result, reads, [x for x, _ in written], made))
        self._overwritten += written

    def replay(self):
        with as_it_really_is():
            for call, places, reads, written, made in self._kernels:
                current_stream().launch("a replayed kernel", reads, written + made)
                for place, result in zip(tensors_in(places), tensors_in(call()), strict=True):
                    if place is not result:
                        place.copy_(result)


@contextmanager
def capture(graph, stream, capture_error_mode):
    with on_stream(stream):
        wait_for_card("A capture")
        state.recording = graph._record
        try:
            yield
        finally:
            state.recording = None
    with as_it_really_is():
        for tensor, earlier in reversed(graph._overwritten):
            tensor.copy_(earlier)
    # Nothing of a capture has run, so nothing need wait for it.
    current_stream().wait_stream(stream)


class _Compiler(threading.local):
    is_inside = False
    may_compile = True


compiler = _Compiler()


def compile_as_one_kernel(function, fullgraph=False, **options):
    """Like Dynamo, it compiles again for every new shape, layout and constant. A wrapped layer stays as it is."""
    if not fullgraph:
        return function
    known = set()

    def kernel(*args):
        with as_it_really_is():
            if not any(map(is_on_card, tensors_in(args))):
                return function(*args)
            signature = str(tree_map_only(torch.Tensor, lambda x: (_static_shape(x), _strides(x), x.dtype), args))
            if signature not in known and (state.recording or not compiler.may_compile):
                raise RuntimeError(f"{function.__name__} compiles again, for {signature}")
            known.add(signature)
            return run_kernel(function.__name__, inlined, args, {})

    def inlined(*args):
        compiler.is_inside = True
        try:
            return function(*args)
        finally:
            compiler.is_inside = False

    return kernel


@contextmanager
def set_stance(stance):
    compiler.may_compile = stance != "fail_on_recompile"
    try:
        yield
    finally:
        compiler.may_compile = True


def _static_shape(tensor):
    dynamic = getattr(tensor, "_dynamo_weak_dynamic_indices", ())
    return [None if dim in dynamic else size for dim, size in enumerate(tensor.shape)]


def _strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
