"""Attention in which only some stretches of a block's queries and keys meet. The results keep the block's shape."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.attention import attend, attend_backward
from meshwright.ops.band import Band
from meshwright.ops.packed import Packing, attend_packed, attend_packed_backward

Stretch = tuple[int, slice]
"""A sequence of the batch, and some of its positions."""


class Segments(NamedTuple):
    """The nth stretch of queries sees the nth stretch of keys. Without stretches, `packing` cuts up the whole block."""

    packing: Packing
    queries: Sequence[Stretch] | None = None
    keys: Sequence[Stretch] | None = None

    def is_whole(self, q: Tensor, k: Tensor) -> bool:
        """Whether every sequence of the block lies within one document, so that there is nothing to mask."""
        sides = (self.packing.query_lengths, q), (self.packing.key_lengths, k)
        return all(list(lengths) == [x.shape[1]] * len(x) for lengths, x in sides)


def attend_within(
    segments: Segments | Band | None, q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> tuple[Tensor, Tensor]:
    """As `attend`. A query in no segment gets zeros and a log-sum-exp of -inf, which a merge passes over."""
    if isinstance(segments, Band):
        return segments.attend(q, k, v)
    if segments is None or segments.is_whole(q, k):
        return attend(q, k, v, causal)
    packing, queries, keys = segments
    if queries == []:
        return q.new_zeros(q.shape), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    out, lse = attend_packed(_pack(q, queries), _pack(k, keys), _pack(v, keys), packing, causal)
    return _unpack(out, queries, q), _unpack(lse, queries, q, -torch.inf)


def attend_within_backward(
    segments: Segments | Band | None,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(segments, Band):
        return segments.attend_backward(dout, q, k, v, out, lse)
    if segments is None or segments.is_whole(q, k):
        return attend_backward(dout, q, k, v, out, lse, causal)
    packing, queries, keys = segments
    if queries == []:
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    dout, own_q, out, lse = (_pack(x, queries) for x in (dout, q, out, lse))
    dq, dk, dv = attend_packed_backward(dout, own_q, _pack(k, keys), _pack(v, keys), out, lse, packing, causal)
    return _unpack(dq, queries, q), _unpack(dk, keys, k), _unpack(dv, keys, v)


def _pack(x: Tensor, stretches: Sequence[Stretch] | None) -> Tensor:
    return x.flatten(0, 1) if stretches is None else torch.cat([x[stretch] for stretch in stretches])


def _unpack(packed: Tensor, stretches: Sequence[Stretch] | None, block: Tensor, elsewhere: float = 0.0) -> Tensor:
    """A shape that followed the documents would make every fused function compile again at each step."""
    if stretches is None:
        return packed.unflatten(0, block.shape[:2])  # type: ignore[no-any-return]
    whole = packed.new_full((*block.shape[:2], *packed.shape[1:]), elsewhere)
    for stretch, part in zip(stretches, packed.split([at.stop - at.start for _, at in stretches]), strict=True):
        whole[stretch] = part
    return whole
