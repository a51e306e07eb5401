"""Context parallelism: exact causal attention, with the KV blocks travelling a ring under a running softmax.

Each rank holds an early and a late piece of the sequence (`zigzag_positions`). Its own block is causal as it stands.
Against any other rank's block exactly half of the pairs are visible, and they form one unmasked rectangle.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm.group import Group, Pending
from meshwright.kernels.attention import attend, attend_backward, merge_attention


class _Block(NamedTuple):
    k: Tensor
    v: Tensor
    queries: slice
    keys: slice


def ring_attention(ring: Group, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp for q [batch, positions, heads, head_dim]. `kv` stacks k and v."""
    blocks = _circulate(ring, kv, "kv")
    own = next(blocks)
    out, lse = attend(q, own.k, own.v, causal=True)
    for k, v, queries, _ in blocks:
        out = out.float()
        block_out, block_lse = attend(q[:, queries], k, v, causal=False)
        out[:, queries], lse[:, queries] = merge_attention(out[:, queries], lse[:, queries], block_out, block_lse)
    return out.to(q.dtype), lse


def ring_attention_backward(
    ring: Group, dout: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv. The gradient of each block follows one hop behind it, in fp32, and ends at its owner."""
    blocks = _circulate(ring, kv, "kv again")
    own = next(blocks)
    dq, dk, dv = attend_backward(dout, q, own.k, own.v, out, lse, causal=True)
    travelling: Pending | None = None
    for k, v, queries, keys in blocks:
        dq = dq.float()
        block_dq, block_dk, block_dv = attend_backward(
            dout[:, queries], q[:, queries], k, v, out[:, queries], lse[:, queries], causal=False
        )
        dq[:, queries] += block_dq
        dkv = travelling.wait() if travelling else torch.zeros_like(kv, dtype=torch.float32)
        dkv[0, :, keys] += block_dk
        dkv[1, :, keys] += block_dv
        travelling = ring.shift(dkv, "kv gradients")
    if travelling:
        dkv = travelling.wait()
        dk, dv = dkv[0] + dk, dkv[1] + dv
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _circulate(ring: Group, kv: Tensor, purpose: str) -> Iterator[_Block]:
    """Every rank's visible keys, beginning with this rank's. The next block is in flight while one is used."""
    half = kv.shape[2] // 2
    everything, early, late = slice(None), slice(half), slice(half, None)
    for hop in range(ring.size):
        arriving = ring.shift(kv, purpose) if hop < ring.size - 1 else Pending(kv)
        owner = (ring.index - hop) % ring.size
        queries = late if owner > ring.index else everything
        keys = early if owner < ring.index else everything
        yield _Block(kv[0, :, keys], kv[1, :, keys], queries, keys)
        kv = arriving.wait()
