"""The embedding and the loss, with the vocabulary split over the tensor group. Whole logits never exist."""

import torch
from torch import Tensor

from meshwright.kernels.loss import logit_summary, logits_to_gradient, loss_chunk_tokens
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
        chunks = (t.split(loss_chunk_tokens(x.device)) for t in (x, labels - self._ids.start, labels != IGNORED))
        sums = [self._cross_entropy(x_chunk @ table.t(), *rest)[0] for x_chunk, *rest in zip(*chunks, strict=True)]
        return torch.stack(sums).sum()

    def loss_and_gradient(self, stream: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The summed loss, and the stream's gradient of `scale` times it. Each chunk's logits are used once and go."""
        table = self._table.value
        x = self._tensor.gather(stream, "output").wait()[: len(labels)]
        dx = torch.empty_like(x)
        loss_sum = x.new_zeros((), dtype=torch.float64)
        chunks = (t.split(loss_chunk_tokens(x.device)) for t in (x, dx, labels - self._ids.start, labels != IGNORED))
        for x_chunk, dx_chunk, local_labels, counted in zip(*chunks, strict=True):
            logits = x_chunk @ table.t()
            chunk_sum, lse = self._cross_entropy(logits, local_labels, counted)
            loss_sum += chunk_sum
            logits_to_gradient(logits, local_labels, lse, counted * scale)
            torch.mm(logits, table, out=dx_chunk)
            self._table.add_linear_grad(logits, x_chunk)
            del logits
        return loss_sum, self._tensor.reduce(dx, "output").wait()

    def _cross_entropy(self, logits: Tensor, local_labels: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and each token's log-sum-exp over the whole vocabulary."""
        summaries = self._tensor.group.all_gather(logit_summary(logits, local_labels)[None], "loss").wait()
        lse, label_logits = summaries[:, 0].logsumexp(0), summaries[:, 1].sum(0)
        return ((lse - label_logits) * counted).sum(dtype=torch.float64), lse

    def _locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row here, and whether it is here at all. Masks keep the host from waiting for a count."""
        shifted = tokens - self._ids.start
        rows = shifted.clamp(0, len(self._ids) - 1)
        return rows, rows == shifted
