"""Causal attention for a wrapped module: on the ring where the fused kernels can do it, and else by an all-gather."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from meshwright.parallel import autograd
from meshwright.spec.partition import zigzag_positions

_BAND = 512


class Form(NamedTuple):
    scale: float | None = None
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of a key whose value is zero."""
    dropout: float = 0.0

    @property
    def rides_the_ring(self) -> bool:
        return not (self.cap or self.dropout) and self.sinks is None


Attend = Callable[[Tensor, Tensor, Tensor, Form], Tensor]
stand_in: Attend | None = None
"""The checks before a run put a function of their own here."""


def module_attention(q: Tensor, k: Tensor, v: Tensor, form: Form) -> Tensor:
    """All are [batch, positions, heads, head_dim]. The values may have another head_dim."""
    return (stand_in or attend)(q.to(v.dtype), k.to(v.dtype), v, form)


def attend(q: Tensor, k: Tensor, v: Tensor, form: Form) -> Tensor:
    # The kernels have one head_dim, and the scale that goes with it.
    width, scale = max(q.shape[-1], v.shape[-1]), form.scale or q.shape[-1] ** -0.5
    if abs(scale * width**0.5 - 1) > 1e-9:
        q = q * (scale * width**0.5)
    q, k, padded = (x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
    kv = torch.stack([k, padded])
    if not autograd.in_a_block:
        out = _in_bands(q, kv, list(range(q.shape[1])), None, form)
    elif form.rides_the_ring:
        out = autograd.RingAttention.apply(q, kv, form.window)
    else:
        out = _gathered(q, kv, form)
    return out[..., : v.shape[-1]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gathered(q: Tensor, kv: Tensor, form: Form) -> Tensor:
    frame = autograd.current_frame()
    ring = frame.groups["cp"]
    if ring.size > 1:
        early, late = autograd.AllGather.apply(kv, "cp", ring.size).chunk(2, dim=3)
        kv = torch.cat([*early.unbind(), *reversed(late.unbind())], dim=2)
    positions = zigzag_positions(kv.shape[2], ring.size, ring.index)
    return _in_bands(q, kv, positions, frame.documents.positions if frame.documents else None, form)


def _in_bands(q: Tensor, kv: Tensor, positions: list[int], in_document: Tensor | None, form: Form) -> Tensor:
    """`kv` has the whole sequence. The scores exist for a band of queries at a time, and again in the backward pass."""
    seq_len = kv.shape[2]
    window, (q, k, v) = min(form.window or seq_len, seq_len), (x.transpose(1, 2) for x in (q, *kv.unbind()))
    if len(positions) == window and in_document is None and form._replace(dropout=0).rides_the_ring:
        out = functional.scaled_dot_product_attention(q, k, v, None, form.dropout, True, enable_gqa=True)
        return out.transpose(1, 2)
    bands, half = [], -(-len(positions) // 2)
    # A band stays within one of the rank's two pieces, so its positions are consecutive.
    for start in (*range(0, half, _BAND), *range(half, len(positions), _BAND)):
        rows = slice(start, min(start + _BAND, half if start < half else len(positions)))
        first, stop = positions[start], positions[rows.stop - 1] + 1
        keys = slice(max(0, first - window + 1), stop)
        reach = None if in_document is None else in_document[:, rows]
        arguments = q[:, :, rows], k[:, :, keys], v[:, :, keys], window, reach, form
        bands.append(checkpoint(_band, *arguments, use_reentrant=False))
    return torch.cat(bands, dim=2).transpose(1, 2)


def _band(q: Tensor, k: Tensor, v: Tensor, window: int, reach: Tensor | None, form: Form) -> Tensor:
    """The last query and the last key are the same token. `reach` is how far back each query's document goes."""
    q, k, v = q.unflatten(1, (k.shape[1], -1)), k[:, :, None], v[:, :, None]
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5
    if form.cap:
        scores = (scores / form.cap).tanh() * form.cap
    keys = torch.arange(k.shape[3], device=q.device)
    distance = keys[-q.shape[3] :, None] - keys
    hidden = (distance < 0) | (distance >= window)
    if reach is not None:
        hidden = hidden | (distance > reach[:, None, None, :, None])
    scores = scores.masked_fill(hidden, -torch.inf)
    if form.sinks is not None:
        scores = torch.cat([scores, form.sinks.float().view(*q.shape[1:3], 1, 1).expand(*q.shape[:4], 1)], dim=-1)
    shares = functional.dropout(scores.softmax(-1)[..., : k.shape[3]], form.dropout)
    return (shares.to(v.dtype) @ v).flatten(1, 2)
