"""From the QKV projection to attention's inputs: the split into heads, QK norm and rotary positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.fusion import fused
from meshwright.ops.norm import inverse_rms, rms_norm, rms_norm_backward


class Rotation(NamedTuple):
    """fp32, [positions, 1, rotated channels / 2], with a dim for the batch in front where its sequences differ."""

    cos: Tensor
    sin: Tensor
    unrotated: int = 0
    """The last channels of each head, which partial RoPE leaves as they are."""


class HeadNorms(NamedTuple):
    q_weight: Tensor
    k_weight: Tensor
    eps: float


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, unrotated: int) -> Tensor:
    """Of the channels that turn, each of the first half pairs with one of the second, as in transformers."""
    if unrotated:
        return torch.cat([_rotate(x[..., :-unrotated], cos, sin, 0), x[..., -unrotated:]], dim=-1)
    # With no `cat`, the kernel needs no masked loads.
    halves, signs = x.unflatten(-1, (2, -1)), torch.arange(-1, 2, 2, device=x.device)[:, None]
    rotated = (halves * cos.unsqueeze(-2)).addcmul_(halves.flip(-2), sin.unsqueeze(-2) * signs)
    return rotated.flatten(-2).to(x.dtype)  # type: ignore[no-any-return]


def _split(qkv: Tensor, kv_heads: int, rotation: Rotation) -> tuple[Tensor, ...]:
    positions, _, half = rotation.cos.shape[-3:]
    heads = qkv.view(len(qkv) // positions, positions, -1, 2 * half + rotation.unrotated)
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
    dq, dk = (_rotate(grad, rotation.cos, -rotation.sin, rotation.unrotated) for grad in (dq, dk))
    norm_grads: tuple[Tensor, ...] = ()
    if norms is not None:
        assert qkv is not None
        q, k, _ = _split(qkv, dk.shape[2], rotation)
        dq, q_weight_grad = rms_norm_backward(dq, q, norms.q_weight, inverse_rms(q, norms.eps))
        dk, k_weight_grad = rms_norm_backward(dk, k, norms.k_weight, inverse_rms(k, norms.eps))
        norm_grads = (q_weight_grad, k_weight_grad)
    return torch.cat([dq, dk, dv], dim=2).flatten(2).flatten(0, 1), norm_grads
