"""Sliding-window attention, from kernels that know only a causal square and an unmasked rectangle.

The band that a window leaves of the scores is cut into such pieces. Its far edge is a causal square too, once queries
and keys are both read backwards. A query's pieces are merged by their log-sum-exp, as a ring's blocks are.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.ops.device import to_device
from meshwright.ops.packed import Packing, attend_packed, attend_packed_backward


class Piece(NamedTuple):
    """Each range descends where the piece is read backwards."""

    queries: range
    keys: range
    causal: bool


def band_pieces(queries: range, keys: range, window: int) -> Iterator[Piece]:
    """For positions in one document. The keys either include the queries, or all come before them."""
    for start in range(queries.start, min(queries.stop, keys.stop + window - 1), window):
        stop = min(start + window, queries.stop)
        if start in keys:
            yield Piece(range(start, stop), range(start, stop), causal=True)
        # All of these queries see the keys from `edge` on.
        first, edge, end = max(keys.start, start - window + 1), stop - window, min(keys.stop, start)
        if near := range(max(first, edge), end):
            yield Piece(range(start, stop), near, causal=False)
        if far := range(first, min(edge, end)):
            last_queries = range(far.start + window - 1, far.stop + window - 1)
            yield Piece(last_queries[::-1], far[::-1], causal=True)
            if last_queries.start > start:
                yield Piece(range(start, last_queries.start), far, causal=False)


class _Call(NamedTuple):
    queries: Tensor
    keys: Tensor
    packing: Packing
    causal: bool


class Band:
    """The pieces of one block of attention, by their rows among all of the block's tokens."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self._calls = []
        for causal in (True, False):
            if chosen := [piece for piece in pieces if piece.causal == causal]:
                sides = [piece.queries for piece in chosen], [piece.keys for piece in chosen]
                q_rows, k_rows = (np.concatenate([np.arange(r.start, r.stop, r.step) for r in side]) for side in sides)
                q_lengths, k_lengths = ([len(rows) for rows in side] for side in sides)
                packing = (
                    Packing.of_documents(q_lengths, device) if causal else Packing.of(q_lengths, k_lengths, device)
                )
                indices = (to_device(torch.from_numpy(rows), device) for rows in (q_rows, k_rows))
                self._calls.append(_Call(next(indices), next(indices), packing, causal))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """As `attend`. A query that sees no key gets zeros and a log-sum-exp of -inf."""
        shape, (q, k, v) = q.shape, (x.flatten(0, 1) for x in (q, k, v))
        parts = [
            (rows, *attend_packed(q[rows], k[keys], v[keys], packing, causal))
            for rows, keys, packing, causal in self._calls
        ]
        top = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
        for rows, _, lse in parts:
            top.scatter_reduce_(0, rows[:, None].expand_as(lse), lse, "amax")
        total, out = torch.zeros_like(top), torch.zeros_like(q, dtype=torch.float32)
        for rows, part, lse in parts:
            share = (lse - top[rows]).exp_()
            total.index_add_(0, rows, share)
            out.index_add_(0, rows, part * share[..., None])
        # The largest share is 1, so only a query without keys has less.
        out /= total.clamp(min=1)[..., None]
        return out.to(q.dtype).view(shape), (top + total.log()).view(shape[:3])

    def attend_backward(self, *block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `attend_backward`, of dout, q, k, v, out and lse."""
        dout, q, k, v, out, lse = (x.flatten(0, 1) for x in block)
        sums = [torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v)]
        for rows, keys, packing, causal in self._calls:
            grads = attend_packed_backward(dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], packing, causal)
            for total, at, grad in zip(sums, (rows, keys, keys), grads, strict=True):
                total.index_add_(0, at, grad.float())
        dq, dk, dv = (total.to(x.dtype).view(x.shape) for total, x in zip(sums, block[1:4], strict=True))
        return dq, dk, dv
