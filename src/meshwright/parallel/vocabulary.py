"""The embedding and the loss, with the vocabulary split over the tensor group. Whole logits never exist."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops.gemm import PLAIN
from meshwright.ops.loss import (
    cross_entropy_in_place,
    logit_summary,
    logits_to_gradient,
    loss_chunk_tokens,
    soft_cap,
    soft_cap_backward,
)
from meshwright.parallel.tensor import TensorParallel
from meshwright.parallel.weight import Weight

IGNORED = -100
"""The label of a token that counts neither in the loss nor in its divisor."""


class ZLoss(NamedTuple):
    """PaLM's z-loss: `weight` times the square of each counted token's log-sum-exp."""

    weight: float
    total: Tensor
    """Of the squares, over this step's micro-batches so far."""


@dataclass(frozen=True)
class VocabularyParallel:
    tensor: TensorParallel
    table: Weight
    ids: range
    """Those of this rank's rows."""
    bias: Weight | None = None
    scale: float = 1.0
    cap: float | None = None
    """The logits are `scale` times the output layer's result, soft-capped at this."""
    z_loss: ZLoss | None = None

    def embed(self, tokens: Tensor) -> Tensor:
        rows, mine = self._locate(tokens)
        return self.tensor.reduce(self.table.value[rows] * mine[:, None], "embedding").wait()

    def embed_backward(self, dstream: Tensor, tokens: Tensor, frozen_id: int | None) -> None:
        rows, mine = self._locate(tokens)
        if frozen_id is not None:
            mine &= tokens != frozen_id
        dy = self.tensor.gather(dstream, "embedding").wait()[: len(tokens)]
        if not self.table.is_frozen:
            self.table.grad.index_add_(0, rows, dy.float() * mine[:, None])

    def loss(self, stream: Tensor, labels: Tensor) -> Tensor:
        x = self.tensor.gather(stream, "output").wait()[: len(labels)]
        chunks = (t.split(loss_chunk_tokens(x.device)) for t in (x, labels - self.ids.start))
        losses = [self._cross_entropy(self._logits(rows)[0], own)[0] for rows, own in zip(*chunks, strict=True)]
        return (torch.cat(losses) * (labels != IGNORED)).sum(dtype=torch.float64)

    def loss_and_gradient(self, stream: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the stream's gradient of `scale` times it. Each chunk's logits are used once and go."""
        width, counted = len(self.ids), labels != IGNORED
        x = self.tensor.gather(stream, "output").wait()[: len(labels)]
        dx, losses, weights = torch.empty_like(x), [], counted * (scale * self.scale)
        lses, z_weight = [], self.z_loss.weight if self.z_loss else 0.0
        chunks = (t.split(loss_chunk_tokens(x.device)) for t in (x, dx, labels - self.ids.start, weights))
        for x_chunk, dx_chunk, local_labels, token_weights in zip(*chunks, strict=True):
            logits, uncapped = self._logits(x_chunk)
            if self.tensor.group.size == 1 and not z_weight:
                losses.append(cross_entropy_in_place(logits, local_labels, width, token_weights))
            else:
                chunk_losses, lse = self._cross_entropy(logits, local_labels)
                logits_to_gradient(logits, local_labels, width, lse, token_weights, z_weight)
                losses.append(chunk_losses)
                lses.append(lse)
            if self.cap:
                soft_cap_backward(logits, uncapped, self.cap)
            if self.bias:
                self.bias.add_grad(logits[:, :width].sum(0, dtype=torch.float32))
            self.table.multiplier(PLAIN).dgrad(logits, dx_chunk)
            self.table.add_wgrad(logits, x_chunk, PLAIN)
            del logits, uncapped
        if self.z_loss:
            self.z_loss.total.add_((torch.cat(lses).square() * counted).sum(dtype=torch.float64))
        return (torch.cat(losses) * counted).sum(dtype=torch.float64), self.tensor.reduce(dx, "output").wait()

    def _logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With the soft cap and without."""
        # The input is the smaller of the two to scale.
        logits = self.table.multiplier(PLAIN).fprop(x if self.scale == 1 else x * self.scale)
        if self.bias:
            logits[:, : len(self.ids)].add_(self.bias.value, alpha=self.scale)
        return soft_cap(logits, self.cap) if self.cap else logits, logits

    def _cross_entropy(self, logits: Tensor, local_labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and its log-sum-exp over the whole vocabulary."""
        own = logit_summary(logits, local_labels, len(self.ids))
        summaries = self.tensor.group.all_gather(own[None], "loss").wait()
        lse = summaries[:, 0].logsumexp(0)
        return lse - summaries[:, 1].sum(0), lse

    def _locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row here, and whether it is here at all. Masks keep the host from waiting for a count."""
        shifted = tokens - self.ids.start
        rows = shifted.clamp(0, len(self.ids) - 1)
        return rows, rows == shifted
