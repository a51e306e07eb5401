"""From the QKV projection to attention's inputs: the split into heads, QK norm and rotary positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.fusion import fused
from meshwright.ops.norm import inverse_rms, rms_norm, rms_norm_backward
from meshwright.spec.model import Rope


class Rotation(NamedTuple):
    """fp32, [positions, 1, head_dim / 2], with a dim for the batch in front where its sequences differ."""

    cos: Tensor
    sin: Tensor


class HeadNorms(NamedTuple):
    q_weight: Tensor
    k_weight: Tensor
    eps: float


def rotation_table(rope: Rope, head_dim: int, positions: Tensor, device: torch.device) -> Rotation:
    """The angles are fp32 whatever the precision: that is what published weights were trained with."""
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    slowed = frequencies / rope.factor
    if rope.original_positions and rope.low_freq_factor and rope.high_freq_factor:
        turns = rope.original_positions / (2 * math.pi / frequencies)
        unchanged = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        slowed = (1 - unchanged) * frequencies / rope.factor + unchanged * frequencies
    angles = positions.float()[:, None, None] * slowed
    return Rotation(angles.cos().to(device), angles.sin().to(device))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i pairs with channel i + head_dim / 2, as in transformers."""
    # With no `cat`, the kernel needs no masked loads.
    halves, signs = x.unflatten(-1, (2, -1)), torch.arange(-1, 2, 2, device=x.device)[:, None]
    rotated = (halves * cos.unsqueeze(-2)).addcmul_(halves.flip(-2), sin.unsqueeze(-2) * signs)
    return rotated.flatten(-2).to(x.dtype)  # type: ignore[no-any-return]


def _split(qkv: Tensor, kv_heads: int, rotation: Rotation) -> tuple[Tensor, ...]:
    positions, _, half = rotation.cos.shape[-3:]
    heads = qkv.view(len(qkv) // positions, positions, -1, 2 * half)
    return tuple(heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2))


@fused
def to_heads(qkv: Tensor, kv_heads: int, rotation: Rotation, norms: HeadNorms | None) -> tuple[Tensor, Tensor]:
    """[tokens, width] to q [batch, positions, heads, head_dim] and kv [2, batch, positions, kv_heads, head_dim]."""
    q, k, v = _split(qkv, kv_heads, rotation)
    if norms is not None:
        q, k = rms_norm(q, norms.q_weight, norms.eps).value, rms_norm(k, norms.k_weight, norms.eps).value
    return _rotate(q, *rotation), torch.stack([_rotate(k, *rotation), v])


@fused
def to_heads_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, rotation: Rotation, norms: HeadNorms | None, qkv: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The gradient of `qkv`, and those of the two norm weights. Only QK norm needs `qkv` itself."""
    dq, dk = _rotate(dq, rotation.cos, -rotation.sin), _rotate(dk, rotation.cos, -rotation.sin)
    norm_grads: tuple[Tensor, ...] = ()
    if norms is not None:
        assert qkv is not None
        q, k, _ = _split(qkv, dk.shape[2], rotation)
        dq, q_weight_grad = rms_norm_backward(dq, q, norms.q_weight, inverse_rms(q, norms.eps))
        dk, k_weight_grad = rms_norm_backward(dk, k, norms.k_weight, inverse_rms(k, norms.eps))
        norm_grads = (q_weight_grad, k_weight_grad)
    return torch.cat([dq, dk, dv], dim=2).flatten(2).flatten(0, 1), norm_grads
