"""Attention written out in fp32: what the self-check compares with, and what runs where every other kernel has failed.

Tensors are [batch, heads, positions, head_dim]. The scores exist for a band of queries at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_BAND = 256


def plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q, k, v = _grouped(k.shape[1], q, k, v)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:4])
    for band, scores in _bands(q, k, causal, scale):
        out[:, :, :, band], lse[:, :, :, band] = scores.softmax(-1) @ v, scores.logsumexp(-1)
    return out.flatten(1, 2).to(dtype), lse.flatten(1, 2)


def plain_attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> list[Tensor]:
    dtype = q.dtype
    dout, q, k, v, out, lse = _grouped(k.shape[1], dout, q, k, v, out, lse[..., None])
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for band, scores in _bands(q, k, causal, scale):
        own_dout, own_q, own_out, own_lse = (x[:, :, :, band] for x in (dout, q, out, lse))
        shares = (scores - own_lse).exp()
        dscores = shares * (own_dout @ v.mT - (own_dout * own_out).sum(-1, keepdim=True)) * scale
        dq[:, :, :, band] = dscores @ k
        dk += (dscores.mT @ own_q).sum(2, keepdim=True)
        dv += (shares.mT @ own_dout).sum(2, keepdim=True)
    return [grad.flatten(1, 2).to(dtype) for grad in (dq, dk, dv)]


def _grouped(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    return [tensor.float().unflatten(1, (kv_heads, -1)) for tensor in tensors]


def _bands(q: Tensor, k: Tensor, causal: bool, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Some queries, and their scores."""
    for start in range(0, q.shape[3], _BAND):
        band = slice(start, start + _BAND)
        scores = q[:, :, :, band] @ k.mT * scale
        if causal:
            scores += scores.new_full(scores.shape[3:], -torch.inf).triu(start + 1)
        yield band, scores
