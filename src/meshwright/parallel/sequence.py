"""The residual stream over a tensor group: whole on every rank or, with sequence parallelism, split by tokens.

The tokens travel in chunks, so that one chunk's matrix product can run while another is on the wire. Each chunk is
split over the ranks by itself, which keeps every exchange contiguous. The rows that pad a chunk never reach a matrix
product, and their gradients are zero.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from torch import Tensor

from meshwright.comm.group import Group, Pending
from meshwright.ops.gemm import Operand, pad_rows
from meshwright.spec.partition import sequence_share, sequence_tokens

Rows = TypeVar("Rows", Tensor, Operand)


class Arrival(NamedTuple):
    """A tensor that comes in chunks of rows."""

    whole: Tensor
    chunks: list[Pending]

    def wait(self) -> Tensor:
        for chunk in self.chunks:
            chunk.wait()
        return self.whole

    def as_they_come(self, rows: int) -> Iterator[tuple[slice, Tensor]]:
        """The first `rows`, a chunk at a time."""
        start = 0
        for chunk in self.chunks:
            arrived = chunk.wait()[: rows - start]
            if len(arrived):
                yield slice(start, start + len(arrived)), arrived
            start += len(arrived)


class SequenceParallel:
    """With `sequence_parallel` off, each of its collectives is the all-reduce or nothing."""

    def __init__(self, group: Group, sequence_parallel: bool, chunks: int) -> None:
        self.group, self._chunks = group, chunks
        self._parts = group.size if sequence_parallel else 1

    @property
    def is_split(self) -> bool:
        return self._parts > 1

    @property
    def stream_grad_share(self) -> float:
        """The gradients of norms and biases are summed over the group. Where all saw all tokens, each gives a share."""
        return self._parts / self.group.size

    def stream_rows(self, tokens: int) -> int:
        return sequence_share(tokens, self._parts, self._chunks)

    def own_tokens(self, tokens: int) -> int:
        """How many of this rank's rows are no padding. They come first."""
        return sequence_tokens(tokens, self._parts, self._chunks, self.group.index) if self.is_split else tokens

    def own_rows(self, per_token: Tensor) -> Tensor:
        """This rank's rows, from a tensor that has all of them."""
        if self._parts == 1:
            return per_token
        padded = pad_rows(per_token, self._parts * self.stream_rows(len(per_token)))
        return padded.view(self._chunks, self._parts, -1, *padded.shape[1:])[:, self.group.index].flatten(0, 1)

    def gather(self, stream: Tensor, purpose: str) -> Arrival:
        """From the stream to all tokens, followed by any padding."""
        if self._parts == 1:
            return Arrival(stream, [Pending(stream)])
        whole = stream.new_empty(self._parts * len(stream), stream.shape[1])
        pairs = zip(stream.chunk(self._chunks), whole.chunk(self._chunks), strict=True)
        return Arrival(whole, [self.group.all_gather(part, purpose, out) for part, out in pairs])

    def reduce(self, term: Tensor, purpose: str) -> Arrival:
        """From each rank's term of a sum, for all tokens, to the stream. It is the backward of `gather`, and back."""
        if self._parts == 1:
            return Arrival(term, [self.group.all_reduce(term, purpose)])
        return self.gemm_reduce_scatter(lambda rows, _: rows, term, term, term.shape[1], purpose)

    def gemm_reduce_scatter(
        self, gemm: Callable[[Rows, Tensor | None], Tensor], source: Rows, like: Tensor, width: int, purpose: str
    ) -> Arrival:
        """A chunked GEMM, overlapped with its reduction. `gemm` takes some rows and, optionally, their product's place.

        The product has `width` columns, and the dtype and device of `like`.
        """
        if self._parts == self._chunks == 1:
            return self.reduce(gemm(source, None), purpose)
        stream, size = like.new_empty(self.stream_rows(len(source)), width), self._chunk_rows(len(source))
        sums = []
        for index, out in enumerate(stream.split(size // self._parts)):
            chunk = source[index * size : (index + 1) * size]
            if self._parts == 1:
                sums.append(self.group.all_reduce(gemm(chunk, out), purpose))
            else:
                term = pad_rows(gemm(chunk, None), size) if len(chunk) else like.new_zeros(size, width)
                sums.append(self.group.reduce_scatter(term, purpose, out))
        return Arrival(stream, sums)

    def _chunk_rows(self, tokens: int) -> int:
        return -(-tokens // (self._chunks * self._parts)) * self._parts
