"""Clipping, AdamW, the refresh of the working weights and the clearing of the gradient, in one pass over memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.kernels.fusion import fused


class StepScalars(NamedTuple):
    """What changes from step to step. As tensors on the device, they cause no recompilation."""

    lr: Tensor
    first_correction: Tensor
    second_correction: Tensor
    """1 - beta ** step, for each moment."""
    grad_divisor: Tensor
    skip: Tensor


@fused
def adamw_pass(
    master: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, Tensor],
    weights: Tensor | None,
    scalars: StepScalars,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """A skipped update changes nothing, and leaves the gradient as evidence."""
    lr, first_correction, second_correction, grad_divisor, skip = scalars
    clipped = grad / grad_divisor
    first = betas[0] * moments[0] + (1 - betas[0]) * clipped
    second = betas[1] * moments[1] + (1 - betas[1]) * clipped.square()
    direction = first / first_correction / ((second / second_correction).sqrt() + eps)
    updated = torch.where(skip, master, master * (1 - lr * weight_decay) - lr * direction)
    master.copy_(updated)
    moments[0].copy_(torch.where(skip, moments[0], first))
    moments[1].copy_(torch.where(skip, moments[1], second))
    grad.copy_(torch.where(skip, grad, 0))
    if weights is not None:
        weights.copy_(updated)
