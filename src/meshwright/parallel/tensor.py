"""Tensor parallelism: matrices split by columns going up and by rows coming down, each with its backward.

Between the two, every rank has all tokens and some channels. Outside them lies the residual stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor

from meshwright.comm.group import Group
from meshwright.kernels.linear import Multiply, Products
from meshwright.parallel.stream import Arrival, Stream
from meshwright.parallel.weight import Weight


class _PostponedGrad(NamedTuple):
    """The operands of a weight gradient. The one that came from the stream is kept as the stream has it."""

    weight: Weight
    stream: Tensor
    channels: Tensor
    stream_is_input: bool


class TensorParallel(Stream):
    def __init__(self, group: Group, sequence_parallel: bool, chunks: int, products: Products) -> None:
        super().__init__(group, sequence_parallel, chunks)
        self._products = products
        self._postponed: list[_PostponedGrad] | None = None

    def column(self, stream: Tensor, weight: Weight, tokens: int) -> Tensor:
        x, value = self.gather(stream, "layers"), weight.value
        return _multiply_on_arrival(x, tokens, self._products.output(value), len(value))

    def column_backward(self, dy: Tensor, stream: Tensor, weight: Weight) -> Tensor:
        if self._postponed is not None:
            self._postponed.append(_PostponedGrad(weight, stream, dy, stream_is_input=True))
            return self._sum_input_grads(dy, weight).wait()
        # Gathering again, behind one product, is what lets the forward pass save only its own tokens.
        x = self.gather(stream, "layers")
        dstream = self._sum_input_grads(dy, weight)
        weight.add_linear_grad(dy, x.wait()[: len(dy)], self._products)
        return dstream.wait()

    def row(self, x: Tensor, weight: Weight) -> Tensor:
        value = weight.value
        return self.reduce_as_made(self._products.output(value), x, len(value), "layers").wait()

    def row_backward(self, dstream: Tensor, x: Tensor, weight: Weight) -> Tensor:
        dy = self.gather(dstream, "layers")
        dx = _multiply_on_arrival(dy, len(x), self._products.input_grad(weight.value), x.shape[1])
        if self._postponed is None:
            weight.add_linear_grad(dy.wait()[: len(x)], x, self._products)
        else:
            self._postponed.append(_PostponedGrad(weight, dstream, x, stream_is_input=False))
        return dx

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
            dy, x = (channels, whole) if stream_is_input else (whole, channels)
            weight.add_linear_grad(dy, x, self._products)

    def _sum_input_grads(self, dy: Tensor, weight: Weight) -> Arrival:
        value = weight.value
        return self.reduce_as_made(self._products.input_grad(value), dy, value.shape[1], "layers")


def _multiply_on_arrival(arrival: Arrival, tokens: int, multiply: Multiply, width: int) -> Tensor:
    if len(arrival.chunks) == 1:
        return multiply(arrival.wait()[:tokens], None)
    product = arrival.whole.new_empty(tokens, width)
    for rows, chunk in arrival.as_they_come(tokens):
        multiply(chunk, product[rows])
    return product
