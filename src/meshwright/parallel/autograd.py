"""The engine's GEMMs, collectives and ring attention as autograd functions, for the blocks that wrap a module.

Where a tensor is the same on all ranks of a tensor group, each rank holds one term of its gradient. The backward of a
sum is then a sum, and that of a gather a reduce-scatter. So whatever a module computes between them, its gradients
are exact once its forward pass is.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function

from meshwright.comm.group import Group
from meshwright.ops.gemm import PLAIN, Gemm
from meshwright.parallel.block import DeferredWgrads
from meshwright.parallel.context import Mask, ring_attention, ring_attention_backward
from meshwright.parallel.masks import AttentionMasks, Documents
from meshwright.parallel.weight import Weight

P = ParamSpec("P")
R = TypeVar("R")
Tape = defaultdict[int, deque[Tensor]]
"""The results of a layer's GEMMs and attention, which selective recomputation keeps."""
_ATTENTION = -1


@dataclass
class Frame:
    """What the functions of this module work with while one block runs. A compiled graph can hold none of it."""

    groups: Mapping[str, Group]
    masks: AttentionMasks
    documents: Documents | None = None
    gemm: Gemm = PLAIN
    weights: Sequence[Weight] = ()
    """Of the block's linear layers, by slot."""
    deferred: DeferredWgrads | None = None
    tape: Tape | None = None
    replays: bool = False
    """Whether the tape is read, and not written."""
    reuses_buffers: bool = False
    """A compiled graph overwrites a tensor once it has no more use for it."""

    def mask(self, q: Tensor, window: int | None) -> Mask:
        return self.masks.of(len(q), q.shape[1] * self.groups["cp"].size, self.documents, window)

    def taped(self, slot: int, compute: Callable[[], Sequence[Tensor]], count: int) -> Sequence[Tensor]:
        if self.tape is not None and self.replays:
            return [self.tape[slot].popleft() for _ in range(count)]
        results = compute()
        if self.tape is not None:
            # The module may change them in place.
            self.tape[slot] += [result.clone() for result in results]
        return results


_frames: list[Frame] = []
in_a_block = False


@contextmanager
def within(frame: Frame) -> Iterator[None]:
    global in_a_block
    _frames.append(frame)
    in_a_block = True
    try:
        # The exchanges of a backward pass must come from this thread, in the order that every rank has.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _frames.pop()
        in_a_block = bool(_frames)


def current_frame() -> Frame:
    return _frames[-1]


def _opaque(shapes: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """The compiler calls such a function as it is. `shapes` makes empty results from the same arguments."""

    def register(function: Callable[P, R]) -> Callable[P, R]:
        operator = torch.library.custom_op(f"meshwright::{function.__name__[1:]}", function, mutates_args=())
        operator.register_fake(shapes)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return operator(*args) if torch.compiler.is_compiling() else function(*args, **kwargs)

        return call

    return register


@_opaque(lambda x, slot, outputs: x.new_empty(*x.shape[:-1], outputs))
def _fprop(x: Tensor, slot: int, outputs: int) -> Tensor:
    frame = current_frame()

    def compute() -> list[Tensor]:
        y, by = x.new_empty(*x.shape[:-1], outputs), frame.weights[slot].multiplier(frame.gemm)
        if y.numel():
            by.fprop(x.reshape(-1, x.shape[-1]), y.view(-1, outputs))
        return [y]

    return frame.taped(slot, compute, 1)[0]


@_opaque(lambda dy, x, slot: (x.new_empty(x.shape), x.new_empty(())))
def _dgrad_and_wgrad(dy: Tensor, x: Tensor, slot: int) -> tuple[Tensor, Tensor]:
    frame, dx = current_frame(), x.new_empty(x.shape)
    weight, gemm, (dy, x) = frame.weights[slot], frame.gemm, (t.reshape(-1, t.shape[-1]) for t in (dy, x))
    if len(x):
        if frame.deferred is not None and frame.reuses_buffers:
            dy, x = dy.clone(), x.clone()
        operand = gemm.prepare(dy.contiguous(), is_grad=True)
        weight.multiplier(gemm).dgrad(operand, dx.view(x.shape))
        wgrad = functools.partial(weight.add_wgrad, operand, x.detach(), gemm)
        wgrad() if frame.deferred is None else frame.deferred.append(wgrad)
    return dx, dx.new_zeros(())


class Linear(Function):
    """x @ weight.T. The wgrad goes straight into the fp32 bucket, and `token` stands for the weight in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, slot: int, outputs: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.slot = slot
        return _fprop(x, slot, outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dtoken = _dgrad_and_wgrad(dy, ctx.saved_tensors[0], ctx.slot)
        return dx, dtoken, None, None


@_opaque(lambda x: x.new_empty(x.shape))
def _all_reduce(x: Tensor) -> Tensor:
    return current_frame().groups["tp"].all_reduce(x.clone(memory_format=torch.contiguous_format), "layers").wait()


class AllReduce(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _all_reduce(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return _all_reduce(dy)


@_opaque(lambda x, axis, ranks: x.new_empty(ranks, *x.shape))
def _all_gather(x: Tensor, axis: str, ranks: int) -> Tensor:
    return current_frame().groups[axis].all_gather(x.contiguous()[None], "layers").wait()


@_opaque(lambda x, axis: x.new_empty(x.shape[1:]))
def _reduce_scatter(x: Tensor, axis: str) -> Tensor:
    return current_frame().groups[axis].reduce_scatter(x.contiguous(), "layers").wait()[0]


class AllGather(Function):
    """The tensors of the group's ranks, along a new first dim."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: str, ranks: int) -> Tensor:
        ctx.axis = axis
        return _all_gather(x, axis, ranks)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _reduce_scatter(dy, ctx.axis), None, None


@_opaque(lambda q, kv, window: (q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)))
def _ring(q: Tensor, kv: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    frame = current_frame()

    def compute() -> list[Tensor]:
        return [x.contiguous() for x in ring_attention(frame.groups["cp"], q, kv.contiguous(), frame.mask(q, window))]

    out, lse = frame.taped(_ATTENTION, compute, 2)
    return out, lse


@_opaque(lambda dout, q, kv, out, lse, window: (q.new_empty(q.shape), kv.new_empty(kv.shape)))
def _ring_backward(
    dout: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    frame = current_frame()
    dq, *dkv = ring_attention_backward(frame.groups["cp"], dout, q, kv.contiguous(), out, lse, frame.mask(q, window))
    return dq.contiguous(), torch.stack(dkv).contiguous()


class RingAttention(Function):
    """As `ring_attention`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, window: int | None) -> Tensor:
        out, lse = _ring(q, kv, window)
        ctx.save_for_backward(q, kv, out, lse)
        ctx.window = window
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, out, lse = ctx.saved_tensors
        dq, dkv = _ring_backward(dout, q, kv, out, lse, ctx.window)
        return dq, dkv, None
