"""Running one block of a module, by standing stubs in for its layers and calling its own `forward`.

The first stub receives the embedding's output. Each stub sees the arguments that its layer would get. When the last
one returns a given tensor, the rest of `forward` is the head. Outside their block, parameters are NaN that take no
memory, so a use that the cut does not know of spoils the result.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from meshwright.errors import RunError
from meshwright.models.wrapped.anatomy import Anatomy, LayerKind, Origin, Split
from meshwright.parallel import autograd

Hook = Callable[..., Tensor]
_CASTS = (Tensor.to, Tensor.float, Tensor.type_as)


class Call(NamedTuple):
    """A layer's arguments, apart from the stream."""

    shape: torch.Size
    """Of the stream."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Inputs(NamedTuple):
    ids: Tensor
    positions: Tensor | None = None
    """Only where they do not count from 0."""


class Reached(BaseException):
    """It ends the module's `forward` early. No `except Exception` in there can catch it."""


def call_layer(layer: nn.Module, x: Tensor, call: Call) -> Tensor:
    y = type(layer).forward(layer, x.view(call.shape), *call.args, **call.kwargs)
    return stream_of(y).to(x.dtype).reshape(x.shape)


def stream_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple | list) else result  # type: ignore[no-any-return]


class EngineLinear(nn.Linear):
    """What an `nn.Linear` in a layer becomes. Without a token it is multiplied as usual, and still split."""

    slot: int
    split: Split | None
    ranks: int
    own_inputs: slice
    token: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        x = input[..., self.own_inputs] if self.split == "rowwise_split_input" else input
        x = x.to(self.weight.dtype)
        if self.token is None:
            y = functional.linear(x, self.weight)
        else:
            y = autograd.Linear.apply(x, self.token, self.slot, self.weight.shape[0])
        if self.split in ("rowwise", "rowwise_split_input"):
            y = autograd.AllReduce.apply(y)
        if self.bias is not None:
            y = y + self.bias
        if self.split == "colwise_gather_output":
            y = autograd.AllGather.apply(y, "tp", self.ranks).movedim(0, -2).flatten(-2)
        return y


class AdaptedLinear(nn.Module):
    """What a linear layer of another class, such as GPT-2's Conv1D, becomes with an adapter. No plan splits it."""

    slot: int
    outputs: int
    token: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = autograd.Linear.apply(x.to(self.token.dtype), self.token, self.slot, self.outputs)
        return y if self.bias is None else y + self.bias


def adopt_adapted(module: Any, slot: int, is_transposed: bool) -> nn.Module:
    module.__class__, module.slot, module.outputs = AdaptedLinear, slot, module.weight.shape[is_transposed]
    return module  # type: ignore[no-any-return]


def adopt_linears(layer: nn.Module, kind: LayerKind, tp: int, tp_index: int) -> list[EngineLinear]:
    linears: list[Any] = [layer.get_submodule(name) for name in kind.linears]
    for slot, (name, linear) in enumerate(zip(kind.linears, linears, strict=True)):
        share = linear.in_features // tp
        linear.__class__, linear.slot, linear.token, linear.ranks = EngineLinear, slot, None, tp
        linear.split = dict(kind.splits).get(name) if tp > 1 else None
        linear.own_inputs = slice(tp_index * share, (tp_index + 1) * share)
    return linears


class Cut:
    def __init__(self, module: nn.Module, origin: Origin, device: torch.device, dtype: torch.dtype) -> None:
        """It takes the module over. `originals` are its parameters as they were built."""
        self.module, self._origin, self._dtype, self._device = module, origin, dtype, device
        self.originals = {name: param for name, param in module.named_parameters() if param.is_floating_point()}
        self._places: dict[str, list[tuple[nn.Module, str]]] = defaultdict(list)
        names = {id(param): name for name, param in self.originals.items()}
        for owner in module.modules():
            for key, param in owner._parameters.items():
                if id(param) in names:
                    self._places[names[id(param)]].append((owner, key))
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        self.placeholders = {name: nan.expand(param.shape) for name, param in self.originals.items()}
        self._placeholder_ids = set(map(id, self.placeholders.values()))
        self._bind(self.placeholders)
        for owner in module.modules():
            for held in (owner._buffers, owner._parameters):
                kept = {key: x for key, x in held.items() if x is not None and id(x) not in self._placeholder_ids}
                held.update({key: x if x.is_meta else x.to(device) for key, x in kept.items()})  # type: ignore[misc]
        self.layers: list[nn.Module] = []
        self.returns_a_loss = False
        self._results: Sequence[int] = ()
        self._on_layer: list[Callable[[int, Tensor, Call], Any]] = []

    @classmethod
    def along(
        cls, anatomy: Anatomy, module: nn.Module, origin: Origin, device: torch.device, dtype: torch.dtype
    ) -> "Cut":
        cut = cls(module, origin, device, dtype)
        cut.stand_in_for(anatomy.prefixes, [kind.results for kind in anatomy.layers])
        return cut

    def stand_in_for(self, prefixes: Sequence[str], results: Sequence[int]) -> None:
        self.layers, self._results = [self.module.get_submodule(prefix[:-1]) for prefix in prefixes], results
        for index, layer in enumerate(self.layers):
            first = next(iter(inspect.signature(partial(type(layer).forward, layer)).parameters), "")
            layer.forward = partial(self._stub, index, first)

    @contextmanager
    def bound(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        self._bind(values)
        try:
            yield
        finally:
            self._bind({name: self.placeholders[name] for name in values})

    def autocast(self) -> torch.autocast:
        """A user's module may hold fp32 buffers beside its narrower weights. transformers' cast for themselves."""
        enabled = self._origin.factory is not None and self._dtype != torch.float32
        return torch.autocast(self._device.type, torch.bfloat16, enabled, cache_enabled=False)

    def run(
        self, inputs: Inputs, on_layer: Callable[[int, Tensor, Call], Any], hooks: Mapping[Any, Hook] = {}
    ) -> Tensor:
        """The logits. `hooks` take the place of a function's calls with the placeholder of one name as its weight."""
        keywords = dict[str, Any]()
        if inputs.positions is not None:
            keywords["position_ids"] = inputs.positions
        if not self._origin.factory:
            keywords["use_cache"] = False
            if inputs.positions is not None:
                # Else transformers takes a jump in the positions for the start of a document.
                keywords["attention_mask"] = torch.ones_like(inputs.ids)
        by_weight = {(function, id(self.placeholders[name])): hook for (function, name), hook in hooks.items()}
        args, keywords = (
            ((inputs.ids,), keywords) if self._origin.factory else ((), keywords | {"input_ids": inputs.ids})
        )
        self._on_layer.append(on_layer)
        try:
            with _Tables(by_weight, self._placeholder_ids), self.autocast():
                result = self.module(*args, **keywords)
        finally:
            self._on_layer.pop()
        self.returns_a_loss |= any(
            isinstance(x, Tensor) and x.requires_grad and not x.ndim for x in tree_leaves(result)
        )
        return stream_of(getattr(result, "logits", result))

    def prologue(self, inputs: Inputs, hooks: Mapping[Any, Hook] = {}) -> tuple[Tensor, list[Call]]:
        """The first layer's input as [tokens, hidden], and every layer's arguments."""
        streams: list[Tensor] = []
        calls: list[Call] = []

        def record(index: int, x: Tensor, call: Call) -> Any:
            if index != len(calls):
                raise RunError(
                    f"{self._origin.name} passed over layer {len(calls)}. Every layer must run once, in order."
                )
            streams.append(x)
            calls.append(call)
            if len(calls) == len(self.layers):
                raise Reached
            return self.as_result(index, x)

        with suppress(Reached):
            self.run(inputs, record, hooks)
            raise RunError(f"{self._origin.name} passed over layer {len(calls)}. Every layer must run once, in order.")
        return streams[0].reshape(inputs.ids.numel(), -1), calls

    def epilogue(self, inputs: Inputs, y: Tensor, hooks: Mapping[Any, Hook] = {}) -> Tensor:
        """The logits, from the last layer's output."""
        last = len(self.layers) - 1
        return self.run(
            inputs, lambda index, x, _: self.as_result(index, y.view(x.shape) if index == last else x), hooks
        )

    def as_result(self, index: int, x: Tensor) -> Any:
        return (x, *[None] * (self._results[index] - 1)) if self._results[index] else x

    def _stub(self, index: int, first: str, *args: Any, **kwargs: Any) -> Any:
        x, args = (args[0], args[1:]) if args else (kwargs.pop(first), ())
        return self._on_layer[-1](index, x, Call(x.shape, args, kwargs))

    def _bind(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            for owner, key in self._places[name]:
                owner._parameters[key] = value  # type: ignore[assignment]


class _Tables(TorchFunctionMode):
    def __init__(self, hooks: Mapping[tuple[Any, int], Hook], placeholders: set[int]) -> None:
        super().__init__()
        self._hooks, self._placeholders = hooks, placeholders

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS and any(id(args[0]) == table for _, table in self._hooks):
            # In the trial, which is fp32, the cast did nothing. The engine's own loss takes the logits to fp32.
            return args[0]
        if (func is functional.embedding or func is functional.linear) and len(args) > 1:
            if hook := self._hooks.get((func, id(args[1]))):
                return hook(*args, **kwargs or {})
            if func is functional.embedding and id(args[1]) in self._placeholders:
                # The lookup would first make the placeholder real. One column of it is enough to check the ids.
                return func(args[0], args[1][:, :1]).expand(*args[0].shape, args[1].shape[1]).clone()
        return func(*args, **kwargs or {})
