"""Cross-entropy over one slice of the vocabulary. `labels` count from the slice's start, and may lie outside it."""

import torch
from torch import Tensor

from meshwright.kernels.fusion import fused
from meshwright.spec.partition import LOSS_CHUNK_TOKENS


def loss_chunk_tokens(device: torch.device) -> int:
    return LOSS_CHUNK_TOKENS["cuda" if device.type == "cuda" else "cpu"]


@fused
def logit_summary(logits: Tensor, labels: Tensor) -> Tensor:
    """[2, tokens]: the log-sum-exp over this slice, and the label's logit, or zero where another slice has it."""
    inside = labels.clamp(0, logits.shape[1] - 1)
    picked = logits.gather(1, inside[:, None]).squeeze(1).float()
    return torch.stack([logits.float().logsumexp(1), torch.where(inside == labels, picked, 0.0)])


@fused
def logits_to_gradient(logits: Tensor, labels: Tensor, lse: Tensor, token_weights: Tensor) -> None:
    """Overwrite the logits with the gradient of the weighted loss. `lse` is over the whole vocabulary."""
    probabilities = logits.float().sub_(lse[:, None]).exp_()
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    logits.copy_(probabilities.add_(is_label, alpha=-1).mul_(token_weights[:, None]))
