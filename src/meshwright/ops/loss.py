"""Cross-entropy over one slice of the vocabulary. `labels` count from the slice's start, and may lie outside it.

Only the first `width` columns of the logits are tokens. The rest align the GEMMs, and get no probability.
"""

import torch
from torch import Tensor

from meshwright.ops.fusion import fused
from meshwright.spec.partition import LOSS_CHUNK_TOKENS


def loss_chunk_tokens(device: torch.device) -> int:
    return LOSS_CHUNK_TOKENS["cuda" if device.type == "cuda" else "cpu"]


def _masked(logits: Tensor, width: int) -> Tensor:
    if width == logits.shape[1]:
        return logits.float()
    return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= width, -torch.inf).float()


@fused
def logit_summary(logits: Tensor, labels: Tensor, width: int) -> Tensor:
    """[2, tokens]: the log-sum-exp over this slice, and the label's logit, or zero where another slice has it."""
    return torch.stack(_summary(logits, labels, width))


def _summary(logits: Tensor, labels: Tensor, width: int) -> list[Tensor]:
    # Written out, it compiles to an online softmax that reads each row once. `logsumexp` reads it twice.
    wide = _masked(logits, width)
    top = wide.amax(1, keepdim=True)
    lse = (wide - top).exp_().sum(1, keepdim=True).log() + top
    if torch.compiler.is_compiling():
        # After a gather, the compiler would not overwrite the row in the same kernel.
        return [lse.squeeze(1), wide.where(_is_label(logits, labels, width), 0.0).sum(1)]
    inside = labels.clamp(0, width - 1)
    return [lse.squeeze(1), wide.gather(1, inside[:, None]).squeeze(1).where(inside == labels, 0.0)]


def _is_label(logits: Tensor, labels: Tensor, width: int) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == labels.where(labels < width, -1)[:, None]


@fused
def logits_to_gradient(
    logits: Tensor, labels: Tensor, width: int, lse: Tensor, token_weights: Tensor, z_weight: float = 0.0
) -> None:
    """Overwrite the logits with the gradient of the weighted loss and z-loss. `lse` is over the whole vocabulary."""
    probabilities = _masked(logits, width).sub_(lse[:, None]).exp_()
    if z_weight:
        probabilities.mul_(1 + 2 * z_weight * lse[:, None])
    logits.copy_(probabilities.add_(_is_label(logits, labels, width), alpha=-1).mul_(token_weights[:, None]))


@fused
def cross_entropy_in_place(logits: Tensor, labels: Tensor, width: int, token_weights: Tensor) -> Tensor:
    """Each token's loss, where the slice is the whole vocabulary. The logits become their gradient."""
    lse, picked = _summary(logits, labels, width)
    logits_to_gradient(logits, labels, width, lse, token_weights)
    return lse - picked


@fused
def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return (logits.float() / cap).tanh_().mul_(cap).to(logits.dtype)


@fused
def soft_cap_backward(grad: Tensor, uncapped: Tensor, cap: float) -> None:
    """In place."""
    grad.copy_(grad * (1 - (uncapped.float() / cap).tanh_().square_()))
