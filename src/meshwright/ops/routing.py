"""A router's arithmetic, all in fp32, and the sum over each token's copies."""

import torch
from torch import Tensor

from meshwright.ops.fusion import fused


def top_k(scores: Tensor, k: int, dim: int = -1) -> Tensor:
    """The places of the largest scores, largest first. Of equal ones the lower place wins, on every device."""
    return scores.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, k).contiguous()


@fused
def routing_weights(logits: Tensor, choice: Tensor, renormalizes: bool) -> Tensor:
    """The softmax over all experts at the chosen ones or, renormalized, the softmax over the chosen ones."""
    return logits.gather(1, choice).softmax(1) if renormalizes else logits.softmax(1).gather(1, choice)


@fused
def routing_weights_backward(
    dweights: Tensor, logits: Tensor, choice: Tensor, renormalizes: bool, dscores: Tensor | None
) -> Tensor:
    """The gradient of the logits. `dscores` is what the balance loss adds, as a gradient of their softmax."""
    if renormalizes:
        chosen = _softmax_backward(dweights, logits.gather(1, choice))
        dlogits = torch.zeros_like(logits).scatter(1, choice, chosen)
        return dlogits if dscores is None else dlogits + _softmax_backward(dscores, logits)
    spread = torch.zeros_like(logits).scatter(1, choice, dweights)
    return _softmax_backward(spread if dscores is None else spread + dscores, logits)


def _softmax_backward(dy: Tensor, logits: Tensor) -> Tensor:
    y = logits.softmax(1)
    return y * (dy - (dy * y).sum(1, keepdim=True))


@fused
def sum_copies(rows: Tensor, places: Tensor) -> Tensor:
    """For each token, the sum of the rows at its `places`. It gathers, for atomic additions would not repeat."""
    total = rows.index_select(0, places[:, 0]).float()
    for column in range(1, places.shape[1]):
        total += rows.index_select(0, places[:, column])
    return total.to(rows.dtype)


@fused
def add_gated(x: Tensor, shared: Tensor, gate: Tensor) -> Tensor:
    """x + sigmoid(gate) * shared, with a gate for each row."""
    return (x + gate.sigmoid() * shared).to(x.dtype)


@fused
def add_gated_backward(dy: Tensor, shared: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `shared` and of `gate`."""
    share = gate.sigmoid()
    return (dy * share).to(dy.dtype), (dy.float() * shared).sum(1, keepdim=True) * share * (1 - share)
