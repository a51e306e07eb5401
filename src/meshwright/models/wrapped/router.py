"""A module's own router, run in fp32 and with the engine's `topk`, which breaks ties alike and repeats its choices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.ops.routing import top_k

BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
_SCORING = (torch.softmax, Tensor.softmax, functional.softmax, torch.sigmoid, Tensor.sigmoid, functional.sigmoid)

Choose = Callable[[Tensor, Callable[[], Tensor]], Tensor]
"""From what the router ranks, and what gives its scores, both as [tokens, experts], to the choice."""


class RouterCall(TorchFunctionMode):
    """One call of a router. Run again, it returns the same places from every `topk`."""

    def __init__(self, count: int, choosing_call: int | None = None, choose: Choose | None = None) -> None:
        super().__init__()
        self._count, self._choosing_call, self._choose = count, choosing_call, choose
        self.places: list[Tensor] = []
        self.widths: list[int] = []
        """Of what each `topk` has ranked."""
        self._calls = 0
        self._scores: Tensor | None = None
        self._logits: Tensor | None = None

    def run(self, router: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._calls, self._scores = 0, None
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        device = next(x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        with _in_fp32(router), torch.autocast(device.type, enabled=False), self:
            results = type(router).forward(router, *args, **kwargs)
        first = tree_leaves(results)[0]
        self._logits = first if self._is_for_each_expert(first) else None
        return results

    def take_scores(self) -> Tensor | None:
        """[tokens, experts], with rows that add up to one. They are the router's own, or the softmax of its logits."""
        scores, logits, self._scores, self._logits = self._scores, self._logits, None, None
        if scores is not None:
            return (scores / scores.sum(-1, keepdim=True)).reshape(-1, self._count)
        return None if logits is None else logits.softmax(-1).reshape(-1, self._count)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            return self._topk(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        # A softmax over the chosen experts comes after the choice.
        if func in _SCORING and not self._calls and self._is_for_each_expert(result):
            self._scores = result
        return result

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        if self._calls == len(self.places):
            values = input.detach()
            if self._choose and self._calls == self._choosing_call:
                rows, scores = values.reshape(-1, self._count), self._scores
                choice = self._choose(
                    rows, lambda: rows.softmax(1) if scores is None else scores.detach().view_as(rows)
                )
                self.places.append(choice.view(*input.shape[:-1], k))
            else:
                self.places.append(top_k(values if largest else -values, k, dim))
            self.widths.append(input.shape[dim])
        places, self._calls = self.places[self._calls], self._calls + 1
        return torch.return_types.topk((input.gather(dim, places), places))

    def _is_for_each_expert(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.is_floating_point() and x.shape[-1:] == (self._count,)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


@contextmanager
def _in_fp32(module: nn.Module) -> Iterator[None]:
    held: list[Any] = [(each._parameters, dict(each._parameters)) for each in module.modules()]
    for params, own in held:
        params.update(tree_map_only(Tensor, _widened, own))
    try:
        yield
    finally:
        for params, own in held:
            params.update(own)


def keep_biases_as_buffers(module: nn.Module) -> None:
    """Some routers hold theirs as a parameter, which no gradient reaches and which bf16 would round."""
    for owner in module.modules():
        for name in BIAS_NAMES:
            if (bias := owner._parameters.pop(name, None)) is not None:
                owner.register_buffer(name, bias.detach().float())
