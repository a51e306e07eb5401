"""The cost of a wrapped layer, counted in one forward pass on tensors without contents."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from meshwright.models.wrapped.anatomy import LayerKind, Trace
from meshwright.models.wrapped.cut import Cut, Inputs, adopt_linears, call_layer
from meshwright.models.wrapped.skeleton import build_skeleton
from meshwright.models.wrapped.specimen import CPU, on_one_rank, random_inputs, random_weights
from meshwright.parallel.attention import Form, attend
from meshwright.spec.block import AttentionCost

if TYPE_CHECKING:
    from meshwright.models.wrapped.spec import Wrapped

_REAL_TOKENS = 64
_aten = torch.ops.aten


def trace_layers(model: "Wrapped", seq_len: int, item_bytes: int) -> dict[int, Trace]:
    """By the first layer of each kind. One whose work depends on its tokens runs on a few real ones."""
    dtype, kinds, traces = torch.float32 if item_bytes == 4 else torch.bfloat16, model.anatomy.layers, {}
    log = logging.getLogger(FakeTensorMode.__module__)
    for index in map(kinds.index, dict.fromkeys(kinds)):
        was_disabled, log.disabled = log.disabled, True
        try:
            traces[index] = _trace(model, index, seq_len, dtype, is_static=True)
        except Exception:  # Each use of a value has an error of its own.
            traces[index] = _trace(model, index, min(seq_len, _REAL_TOKENS), dtype, is_static=False)
        finally:
            log.disabled = was_disabled
    return traces


def _trace(model: "Wrapped", index: int, tokens: int, dtype: torch.dtype, is_static: bool) -> Trace:
    cut = Cut.along(model.anatomy, build_skeleton(model.origin, dtype).module.train(), model.origin, CPU, dtype)
    kind, layer, inputs = model.anatomy.layers[index], cut.layers[index], random_inputs(model.vocab, 1, tokens)
    shapes = {model.prefix(index + 1) + member.name: member.shape for member in kind.members}
    with ExitStack() as stack:
        if is_static:
            inputs = Inputs(stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True)).from_tensor(inputs.ids))
            weights = {name: torch.empty(shape, dtype=dtype, requires_grad=True) for name, shape in shapes.items()}
        else:
            weights = {name: weight.to(dtype) for name, weight in random_weights(cut, shapes).items()}
        with torch.no_grad():
            x, calls = cut.prologue(inputs)
        counter = _Counter(tokens, kind, [*weights.values(), *tree_leaves(calls[index])])
        stack.enter_context(on_one_rank(stand_in=counter.attention))
        x = torch.randn(x.shape, dtype=torch.float32 if model.fp32_stream else dtype, requires_grad=True)
        for name, linear in zip(kind.linears, adopt_linears(layer, kind, 1, 0), strict=True):
            linear.forward = partial(counter.linear, name, linear, linear.forward)  # type: ignore[method-assign]
        if kind.sparse:
            layer.get_submodule(kind.sparse.module).forward = counter.experts
        with (
            cut.bound(weights),
            cut.autocast(),
            counter,
            torch.autograd.graph.saved_tensors_hooks(counter.save, lambda x: x),
        ):
            counter.save(x)
            call_layer(layer, x, calls[index])
    return counter.result(is_static)


def _storage(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


class _Counter(TorchDispatchMode):
    """A tensor counts as split if it follows from a column-parallel linear layer, with no row-parallel one between."""

    def __init__(self, tokens: int, kind: LayerKind, lasting: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tokens, self._splits = tokens, dict(kind.splits)
        self._lasting = {_storage(x) for x in lasting if isinstance(x, Tensor)}
        self._split: dict[int, Tensor] = {}
        self._saved: dict[int, Tensor] = {}
        self._linears: list[tuple[str, int, int]] = []
        self._attention: list[tuple[AttentionCost, bool]] = []
        self._macs, self._moved, self._kernels, self._is_paused = [0.0, 0.0], [0.0, 0.0], 0, False

    def result(self, is_static: bool) -> Trace:
        sizes = [
            [x.untyped_storage().nbytes() for at, x in self._saved.items() if (at in self._split) == side]
            for side in (0, 1)
        ]
        pairs = self._macs, self._moved, [sum(side) for side in sizes], [max(side, default=0) for side in sizes]
        macs, moved, saved, largest = ((whole / self._tokens, split / self._tokens) for whole, split in pairs)
        return Trace((*self._linears,), (*self._attention,), macs, moved, self._kernels, saved, largest, is_static)

    def save(self, x: Tensor) -> Tensor:
        if _storage(x) not in self._lasting:
            self._saved[_storage(x)] = x
        return x

    def linear(self, name: str, module: nn.Linear, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        y = self._paused(forward, x)
        if x.numel() == self._tokens * x.shape[-1]:
            self._linears.append((name, x.shape[-1], y.shape[-1]))
        else:
            self._macs[name in self._splits] += x.numel() * y.shape[-1]
        self._split.pop(_storage(y), None)
        if self._splits.get(name) == "colwise":
            self._split[_storage(y)] = y
        return y

    def attention(self, q: Tensor, k: Tensor, v: Tensor, form: Form) -> Tensor:
        cost = AttentionCost(q.shape[2], k.shape[2], max(q.shape[3], v.shape[3]), form.window, form.rides_the_ring)
        self._attention.append((cost, _storage(q) in self._split))
        return self._paused(attend, q, k, v, form)

    def experts(self, x: Tensor, choice: Tensor, weights: Tensor) -> Tensor:
        """Their cost follows from their shapes."""
        return self._paused(Tensor.clone, x)

    def _paused(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        self._is_paused = True
        result = function(*args)
        self._is_paused = False
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = ([x for x in tree_leaves(side) if isinstance(x, Tensor)] for side in ((args, kwargs), result))
        if is_split := any(_storage(x) in self._split for x in inputs):
            self._split |= {_storage(x): x for x in outputs}
        if outputs and not (self._is_paused or func.is_view):
            macs = _macs(func.overloadpacket, args, kwargs or {}, result)
            self._macs[is_split] += macs
            self._moved[is_split] += (
                0 if macs else sum(x.numel() for x in inputs + outputs if _storage(x) not in self._lasting)
            )
            self._kernels += 1
        return result


def _macs(operator: Any, args: Any, kwargs: Any, result: Any) -> float:
    if "grouped_mm" in operator.__name__:
        return int(result.numel() * args[0].shape[-1])
    if operator is _aten._scaled_dot_product_flash_attention_for_cpu:
        return int(2 * args[0].numel() * args[1].shape[2])
    return flop_registry[operator](*args, **kwargs, out_val=result) / 2 if operator in flop_registry else 0
