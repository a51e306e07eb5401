"""RMSNorm and the additions to the residual stream. The arithmetic is fp32 whatever the storage is."""

import torch
from torch import Tensor

from meshwright.kernels.dropout import Dropout, drop
from meshwright.kernels.fusion import fused


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@fused
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(weight).to(x.dtype)


@fused
def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, skip_grad: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `weight`. `skip_grad` is what reaches `x` along the residual stream."""
    wide = x.float()
    scale = _inverse_rms(wide, eps)
    unit, weighted = wide * scale, dy.float() * weight
    dx = weighted.addcmul_(unit, (weighted * unit).mean(-1, keepdim=True), value=-1).mul_(scale)
    if skip_grad is not None:
        dx += skip_grad
    return dx.to(x.dtype), unit.mul_(dy).flatten(0, -2).sum(0)


@fused
def add_branch(x: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None) -> Tensor:
    update = branch.float() if bias is None else branch.float() + bias
    return (x + drop(update, dropout)).to(x.dtype)


@fused
def add_branch_backward(dy: Tensor, dropout: Dropout) -> Tensor:
    return drop(dy.float(), dropout).to(dy.dtype)


@fused
def add_branch_and_norm(
    x: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = add_branch(x, branch, bias, dropout)
    return total, rms_norm(total, weight, eps)
