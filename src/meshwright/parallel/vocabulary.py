"""The embedding and the loss, with the vocabulary split over the tensor group. Whole logits never exist."""

import torch
from torch import Tensor

from meshwright.ops.gemm import PLAIN
from meshwright.ops.loss import cross_entropy_in_place, logit_summary, logits_to_gradient, loss_chunk_tokens
from meshwright.parallel.tensor import TensorParallel
from meshwright.parallel.weight import Weight

IGNORED = -100
"""The label of a token that counts neither in the loss nor in its divisor."""


class VocabularyParallel:
    def __init__(self, tensor: TensorParallel, table: Weight, ids: range) -> None:
        self._tensor, self._table, self._ids = tensor, table, ids

    def embed(self, tokens: Tensor) -> Tensor:
        rows, mine = self._locate(tokens)
        return self._tensor.reduce(self._table.value[rows] * mine[:, None], "embedding").wait()

    def embed_backward(self, dstream: Tensor, tokens: Tensor, frozen_id: int | None) -> None:
        rows, mine = self._locate(tokens)
        if frozen_id is not None:
            mine &= tokens != frozen_id
        dy = self._tensor.gather(dstream, "embedding").wait()[: len(tokens)]
        self._table.grad.index_add_(0, rows, dy.float() * mine[:, None])

    def loss(self, stream: Tensor, labels: Tensor) -> Tensor:
        x, table = self._tensor.gather(stream, "output").wait()[: len(labels)], self._table.value
        chunks = (t.split(loss_chunk_tokens(x.device)) for t in (x, labels - self._ids.start))
        losses = [self._cross_entropy(PLAIN.fprop(rows, table), own)[0] for rows, own in zip(*chunks, strict=True)]
        return (torch.cat(losses) * (labels != IGNORED)).sum(dtype=torch.float64)

    def loss_and_gradient(self, stream: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the stream's gradient of `scale` times it. Each chunk's logits are used once and go."""
        table, width, counted = self._table.value, len(self._ids), labels != IGNORED
        x = self._tensor.gather(stream, "output").wait()[: len(labels)]
        dx, losses = torch.empty_like(x), []
        chunks = (t.split(loss_chunk_tokens(x.device)) for t in (x, dx, labels - self._ids.start, counted * scale))
        for x_chunk, dx_chunk, local_labels, token_weights in zip(*chunks, strict=True):
            logits = PLAIN.fprop(x_chunk, table)
            if self._tensor.group.size == 1:
                losses.append(cross_entropy_in_place(logits, local_labels, width, token_weights))
            else:
                chunk_losses, lse = self._cross_entropy(logits, local_labels)
                logits_to_gradient(logits, local_labels, width, lse, token_weights)
                losses.append(chunk_losses)
            PLAIN.dgrad(logits, table, dx_chunk)
            self._table.add_wgrad(logits, x_chunk, PLAIN)
            del logits
        return (torch.cat(losses) * counted).sum(dtype=torch.float64), self._tensor.reduce(dx, "output").wait()

    def _cross_entropy(self, logits: Tensor, local_labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and its log-sum-exp over the whole vocabulary."""
        own = logit_summary(logits, local_labels, len(self._ids))
        summaries = self._tensor.group.all_gather(own[None], "loss").wait()
        lse = summaries[:, 0].logsumexp(0)
        return lse - summaries[:, 1].sum(0), lse

    def _locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row here, and whether it is here at all. Masks keep the host from waiting for a count."""
        shifted = tokens - self._ids.start
        rows = shifted.clamp(0, len(self._ids) - 1)
        return rows, rows == shifted
