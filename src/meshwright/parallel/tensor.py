"""Tensor parallelism: matrices split by columns going up and by rows coming down, each with its backward.

Between the two, every rank has all tokens and some channels. Outside them lies the residual stream.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from meshwright.comm.group import Group
from meshwright.ops.gemm import PLAIN, Gemm, Operand, for_wgrad, plain
from meshwright.parallel.sequence import Arrival, SequenceParallel
from meshwright.parallel.weight import Weight

_Multiply = Callable[[Operand, Tensor | None], Tensor]


class DeferredWgrad(NamedTuple):
    """The operands of a wgrad. The one that came from the stream is kept as the stream has it."""

    weight: Weight
    stream: Operand
    channels: Operand
    stream_is_input: bool


class TensorParallel(SequenceParallel):
    def __init__(self, group: Group, sequence_parallel: bool, chunks: int, gemm: Gemm) -> None:
        super().__init__(group, sequence_parallel, chunks)
        self.gemm = gemm
        self.stream_gemm = PLAIN if self.is_split else gemm
        """It prepares the stream's operands. Those that are still to be gathered stay plain tensors."""

    def column(self, stream: Operand, weight: Weight, tokens: int) -> Tensor:
        if not self.is_split:
            return weight.multiplier(self.gemm).fprop(stream)
        x, by = self.gather(plain(stream), "layers"), weight.multiplier(self.gemm)
        return _multiply_on_arrival(x, tokens, by.fprop, by.weight.shape[0])

    def column_backward(
        self, dy: Operand, stream: Operand, weight: Weight, deferred: list[DeferredWgrad] | None
    ) -> Tensor:
        if deferred is not None:
            deferred.append(DeferredWgrad(weight, for_wgrad(stream), for_wgrad(dy), stream_is_input=True))
            return self._summed(dy, weight, is_dgrad=True).wait()
        # Gathering again, behind one product, is what lets the forward pass save only its own tokens.
        x = self._whole(stream, len(dy))
        dstream = self._summed(dy, weight, is_dgrad=True)
        weight.add_wgrad(dy, x(), self.gemm)
        return dstream.wait()

    def row(self, x: Operand, weight: Weight) -> Tensor:
        return self._summed(x, weight, is_dgrad=False).wait()

    def row_backward(
        self, dstream: Operand, x: Operand, weight: Weight, deferred: list[DeferredWgrad] | None
    ) -> Tensor:
        by = weight.multiplier(self.gemm)
        arrival = self.gather(plain(dstream), "layers") if self.is_split else None
        if arrival and len(arrival.chunks) > 1:
            dx = _multiply_on_arrival(arrival, len(x), by.dgrad, x.shape[1])
            dy: Operand = arrival.wait()[: len(x)]
        else:
            dy = self.gemm.prepare(arrival.wait()[: len(x)] if arrival else dstream, is_grad=True)
            dx = by.dgrad(dy)
        if deferred is None:
            weight.add_wgrad(dy, x, self.gemm)
        else:
            kept = dstream if self.is_split else for_wgrad(dy)
            deferred.append(DeferredWgrad(weight, kept, for_wgrad(x), stream_is_input=False))
        return dx

    def add_deferred(self, deferred: list[DeferredWgrad]) -> None:
        tokens = len(deferred[-1].channels)
        arriving = self._whole(deferred[-1].stream, tokens)
        while deferred:
            weight, _, channels, stream_is_input = deferred.pop()
            whole = arriving()
            if deferred:
                arriving = self._whole(deferred[-1].stream, tokens)
            dy, x = (channels, whole) if stream_is_input else (whole, channels)
            weight.add_wgrad(dy, x, self.gemm)

    def _whole(self, stream: Operand, tokens: int) -> Callable[[], Operand]:
        """Start the all-gather, if the stream needs one, and return what waits for it."""
        if not self.is_split:
            return lambda: stream
        arrival = self.gather(plain(stream), "layers")
        return lambda: arrival.wait()[:tokens]

    def _summed(self, source: Operand, weight: Weight, is_dgrad: bool) -> Arrival:
        """The group's sum of an fprop or a dgrad."""
        by = weight.multiplier(self.gemm)
        multiply: _Multiply = by.dgrad if is_dgrad else by.fprop
        return self.gemm_reduce_scatter(multiply, source, weight.like, by.weight.shape[is_dgrad], "layers")


def _multiply_on_arrival(arrival: Arrival, tokens: int, multiply: _Multiply, width: int) -> Tensor:
    if len(arrival.chunks) == 1:
        return multiply(arrival.wait()[:tokens], None)
    product = arrival.whole.new_empty(tokens, width)
    for rows, chunk in arrival.as_they_come(tokens):
        multiply(chunk, product[rows])
    return product
