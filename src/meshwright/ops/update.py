"""The optimizer's kernels: a gradient's squared norm, clipping and AdamW in one pass, and Muon's orthogonalization."""

from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.fusion import fused
from meshwright.spec.buckets import ALIGNMENT
from meshwright.spec.muon import NEWTON_SCHULZ_STEPS

# As in torch.optim.Muon.
_QUINTIC, _LEAST_NORM = (3.4445, -4.7750, 2.0315), 1e-7


def sum_of_squares(flat: Tensor) -> Tensor:
    """An fp64 scalar, for a length that is a multiple of the buckets' alignment."""
    # The CPU kernel adds in one long fp32 chain, which loses digits, so it gets short rows. CUDA's adds in a tree.
    norms: Tensor = torch.linalg.vector_norm(flat[None] if flat.is_cuda else flat.view(-1, ALIGNMENT), dim=1)
    return norms.double().square().sum()


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations on a batch of matrices, in their own precision. They bring singular values near 1."""
    (a, b, c), is_tall = _QUINTIC, matrices.shape[1] > matrices.shape[2]
    # By rows first, for the same reason as above.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2).double(), dim=1)
    x = matrices / norms.clamp(min=_LEAST_NORM).to(matrices.dtype)[:, None, None]
    x = x.mT if is_tall else x
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x  # type: ignore[no-any-return]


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
