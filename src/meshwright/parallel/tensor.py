"""Tensor parallelism: matrices split by columns going up and by rows coming down, each with its backward.

Between the two, every rank has all tokens and some channels. Outside them lies the residual stream, which is either
whole on every rank or, with sequence parallelism, split by tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.group import Group, Pending
from meshwright.parallel.weight import Weight


class _PostponedGrad(NamedTuple):
    """The operands of a weight gradient. The one that came from the stream is kept as the stream has it."""

    weight: Weight
    stream: Tensor
    channels: Tensor
    stream_is_input: bool


class TensorParallel:
    def __init__(self, group: Group, sequence_parallel: bool) -> None:
        self.group = group
        self._stream_parts = group.size if sequence_parallel else 1
        self._postponed: list[_PostponedGrad] | None = None

    @property
    def stream_grad_share(self) -> float:
        """The gradients of norms and biases are summed over the group. Where all saw all tokens, each gives a share."""
        return self._stream_parts / self.group.size

    def stream_rows(self, tokens: int) -> int:
        return -(-tokens // self._stream_parts)

    def own_rows(self, per_token: Tensor) -> Tensor:
        """This rank's rows of the residual stream, from a tensor that has all of them."""
        if self._stream_parts == 1:
            return per_token
        return self._pad(per_token).chunk(self._stream_parts)[self.group.index]

    def gather(self, stream: Tensor, purpose: str) -> Pending:
        """From the stream to all tokens, followed by any padding."""
        return Pending(stream) if self._stream_parts == 1 else self.group.all_gather(stream, purpose)

    def reduce(self, term: Tensor, purpose: str) -> Pending:
        """From each rank's term of a sum, for all tokens, to the stream. It is the backward of `gather`, and back."""
        if self._stream_parts == 1:
            return self.group.all_reduce(term, purpose)
        return self.group.reduce_scatter(self._pad(term), purpose)

    def column(self, stream: Tensor, weight: Weight, tokens: int) -> Tensor:
        return self.gather(stream, "layers").wait()[:tokens] @ weight.value.t()

    def column_backward(self, dy: Tensor, stream: Tensor, weight: Weight) -> Tensor:
        if self._postponed is not None:
            self._postponed.append(_PostponedGrad(weight, stream, dy, stream_is_input=True))
            return self.reduce(dy @ weight.value, "layers").wait()
        # Gathering again, behind one product, is what lets the forward pass save only its own tokens.
        x = self.gather(stream, "layers")
        dstream = self.reduce(dy @ weight.value, "layers")
        weight.add_linear_grad(dy, x.wait()[: len(dy)])
        return dstream.wait()

    def row(self, x: Tensor, weight: Weight) -> Tensor:
        return self.reduce(x @ weight.value.t(), "layers").wait()

    def row_backward(self, dstream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        dy = self.gather(dstream, "layers").wait()[: len(x)]
        if self._postponed is None:
            weight.add_linear_grad(dy, x)
        else:
            self._postponed.append(_PostponedGrad(weight, dstream, x, stream_is_input=False))
        return dy @ weight.value

    @contextmanager
    def postponing_weight_grads(self) -> Iterator[Callable[[], None]]:
        """Backward passes inside leave their weight gradients to the function that this yields."""
        postponed = self._postponed = []
        yield partial(self._add_weight_grads, postponed)
        self._postponed = None

    def _add_weight_grads(self, postponed: list[_PostponedGrad]) -> None:
        arriving = self.gather(postponed[-1].stream, "layers")
        while postponed:
            weight, _, channels, stream_is_input = postponed.pop()
            whole = arriving.wait()[: len(channels)]
            if postponed:
                arriving = self.gather(postponed[-1].stream, "layers")
            weight.add_linear_grad(*((channels, whole) if stream_is_input else (whole, channels)))

    def _pad(self, per_token: Tensor) -> Tensor:
        """Padding rows never reach a matrix product, and their gradients are zero."""
        missing = -len(per_token) % self._stream_parts
        return torch.cat([per_token, per_token.new_zeros(missing, *per_token.shape[1:])]) if missing else per_token
