"""RMSNorm and the additions to the residual stream. The arithmetic is fp32 whatever the storage is."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.dropout import Dropout, drop
from meshwright.ops.fusion import fused


class Normed(NamedTuple):
    value: Tensor
    scale: Tensor
    """The inverse RMS of each row. With it saved, the backward pass is one kernel."""


class Update(NamedTuple):
    """A branch's addition to the stream `x`, still to be made."""

    x: Tensor
    branch: Tensor
    bias: Tensor | None
    dropout: Dropout | None
    multiplier: float


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


@fused
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Normed:
    wide = x.float()
    scale = inverse_rms(wide, eps)
    return Normed((wide * scale).mul_(weight).to(x.dtype), scale)


@fused
def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor, skip_grad: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `weight`. `skip_grad` is what reaches `x` along the residual stream."""
    unit, weighted = x * scale, dy.float() * weight
    dx = weighted.addcmul_(unit, (weighted * unit).mean(-1, keepdim=True), value=-1).mul_(scale)
    if skip_grad is not None:
        dx += skip_grad
    return dx.to(x.dtype), unit.mul_(dy).flatten(0, -2).sum(0)


@fused
def add_branch(x: Tensor, branch: Tensor, bias: Tensor | None, dropout: Dropout | None, multiplier: float) -> Tensor:
    update = branch.float() if bias is None else branch.float() + bias
    return x.add(drop(update, dropout), alpha=multiplier).to(x.dtype)


@fused
def add_branch_backward(dy: Tensor, dropout: Dropout | None, multiplier: float) -> Tensor:
    return drop(dy.float() * multiplier, dropout).to(dy.dtype)


@fused
def add_branch_and_norm(
    x: Tensor,
    branch: Tensor,
    bias: Tensor | None,
    dropout: Dropout | None,
    multiplier: float,
    weight: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `rms_norm` of the sum, and then the sum."""
    total = add_branch(x, branch, bias, dropout, multiplier)
    return *rms_norm(total, weight, eps), total
