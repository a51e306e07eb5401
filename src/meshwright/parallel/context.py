"""Context parallelism: exact causal attention, with the KV blocks travelling a ring under a running softmax.

Each rank holds an early and a late piece of the sequence (`zigzag_positions`). Its own block is causal as it stands.
Against any other rank's block exactly half of the pairs are visible, and they form one unmasked rectangle.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.group import Group, Pending
from meshwright.ops.attention import add_block_gradients, merge_attention
from meshwright.ops.band import Band
from meshwright.ops.segments import Segments, attend_within, attend_within_backward

Mask = Sequence[Segments] | Sequence[Band] | None
"""For each rank's block, which of the visible pairs attend. None means all of them."""


class _Block(NamedTuple):
    k: Tensor
    v: Tensor
    queries: slice
    segments: Segments | Band | None


def ring_attention(ring: Group, q: Tensor, kv: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp for q [batch, positions, heads, head_dim]. `kv` stacks k and v."""
    blocks = _circulate(ring, kv, "kv", mask)
    own = next(blocks)
    out, lse = attend_within(own.segments, q, own.k, own.v, causal=True)
    for k, v, queries, segments in blocks:
        out, lse = _as_sum(out), _as_sum(lse)
        merge_attention(out, lse, *attend_within(segments, q[:, queries], k, v, causal=False))
    return out.to(q.dtype), lse


def ring_attention_backward(
    ring: Group, dout: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, mask: Mask
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv. The gradient of each block follows one hop behind it, in fp32, and ends at its owner."""
    blocks = _circulate(ring, kv, "kv again", mask)
    own = next(blocks)
    dq, dk, dv = attend_within_backward(own.segments, dout, q, own.k, own.v, out, lse, causal=True)
    travelling: Pending | None = None
    for k, v, queries, segments in blocks:
        dq = _as_sum(dq)
        block_grads = attend_within_backward(
            segments, dout[:, queries], q[:, queries], k, v, out[:, queries], lse[:, queries], causal=False
        )
        dkv = travelling.wait() if travelling else torch.zeros_like(kv, dtype=torch.float32)
        add_block_gradients(dq, dkv, *block_grads)
        travelling = ring.shift(dkv, "kv gradients")
    if travelling:
        dkv = travelling.wait()
        dk, dv = dkv[0] + dk, dkv[1] + dv
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _as_sum(x: Tensor) -> Tensor:
    """In fp32 and in one layout, whichever kernel made it, so that no fused function compiles again."""
    return x.float().contiguous()


def visible_parts(index: int, owner: int, positions: int) -> tuple[slice, slice]:
    """The queries of rank `index` that see any of `owner`'s keys, and those keys."""
    everything, early, late = slice(None), slice(positions // 2), slice(positions // 2, None)
    return late if owner > index else everything, early if owner < index else everything


def _circulate(ring: Group, kv: Tensor, purpose: str, mask: Mask) -> Iterator[_Block]:
    """Every rank's visible keys, beginning with this rank's. The next block is in flight while one is used."""
    for hop in range(ring.size):
        arriving = ring.shift(kv, purpose) if hop < ring.size - 1 else Pending(kv)
        owner = (ring.index - hop) % ring.size
        queries, keys = visible_parts(ring.index, owner, kv.shape[2])
        yield _Block(kv[0, :, keys], kv[1, :, keys], queries, mask[owner] if mask else None)
        kv = arriving.wait()
