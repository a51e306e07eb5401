"""A decoder layer: two branches of the form x + dropout(row(mix(column(norm(x))))), forward and backward."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.models.llama.mixers import Mixer
from meshwright.models.llama.positions import Positions
from meshwright.ops.gemm import PLAIN, Gemm, Operand, for_wgrad
from meshwright.ops.norm import (
    Normed,
    Update,
    add_branch,
    add_branch_and_norm,
    add_branch_backward,
    rms_norm,
    rms_norm_backward,
)
from meshwright.parallel.block import DeferredWgrads, MicroBatch
from meshwright.parallel.tensor import DeferredWgrad, TensorParallel
from meshwright.parallel.weight import Weight


@dataclass(frozen=True)
class StreamNorm:
    """RMSNorm on the residual stream."""

    weight: Weight
    eps: float
    tensor: TensorParallel

    def forward(self, x: Tensor) -> Normed:
        return rms_norm(x, self.weight.value, self.eps)

    def before_gemm(self, stream: Tensor | Update) -> tuple[Tensor, Operand, Tensor]:
        """The stream with any update added in the same kernel, its norm as an operand, and the norm's scale."""
        produce, constants = self.tensor.stream_gemm.produce, (self.weight.value, self.eps)
        if isinstance(stream, Update):
            (_, scale, x), operand = produce(add_branch_and_norm, *stream, *constants)
            return x, operand, scale
        normed, operand = produce(rms_norm, stream, *constants)
        return stream, operand, normed.scale

    def backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, skip_grad: Tensor | None = None, gemm: Gemm = PLAIN
    ) -> tuple[Tensor, Operand]:
        """The gradient of `x`, and the same as an operand of `gemm`."""
        arguments = dy, x, self.weight.value, scale, skip_grad
        (dx, weight_grad), operand = gemm.produce(rms_norm_backward, *arguments, is_grad=True)
        self.weight.add_grad(weight_grad, self.tensor.stream_grad_share)
        return dx, operand


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None


class BranchSaved(NamedTuple):
    x: Tensor
    scale: Tensor
    normed: Operand | None
    mixer: Any
    mixed: Operand | None


@dataclass(frozen=True)
class Branch:
    name: str
    norm: StreamNorm
    column: Linear
    mixer: Mixer
    row: Linear
    tensor: TensorParallel
    positions: Positions
    selective_recompute: bool
    multiplier: float

    def column_parallel(self, stream: Tensor | Update, batch: MicroBatch) -> tuple[Operand, BranchSaved]:
        """As far as the mixer's output, which is all that the backward pass needs."""
        x, normed, scale = self.norm.before_gemm(stream)
        projected = self.tensor.column(normed, self.column.weight, len(batch.tokens))
        if self.column.bias:
            projected += self.column.bias.value
        mixed, saved = self.mixer.forward(projected, batch)
        if self.selective_recompute:
            return mixed, BranchSaved(x, scale, None, saved, None)
        return mixed, BranchSaved(x, scale, for_wgrad(normed), saved, for_wgrad(mixed))

    def row_parallel(self, mixed: Operand, saved: BranchSaved, batch: MicroBatch) -> Update:
        bias = self.row.bias.value if self.row.bias else None
        dropout = self.positions.dropout(batch, self.name)
        return Update(saved.x, self.tensor.row(mixed, self.row.weight), bias, dropout, self.multiplier)

    def backward(
        self,
        dy: Tensor,
        prepared: Operand,
        saved: BranchSaved,
        batch: MicroBatch,
        deferred: list[DeferredWgrad] | None,
    ) -> Tensor:
        """As far as the gradient of the norm's output. `prepared` is `dy`, perhaps as a GEMM's operand already."""
        dropout = self.positions.dropout(batch, self.name)
        grad = dy if dropout is None and self.multiplier == 1 else add_branch_backward(dy, dropout, self.multiplier)
        if self.row.bias:
            self.row.bias.add_grad(grad.sum(0, dtype=torch.float32), self.tensor.stream_grad_share)
        mixed = self.mixer.output(saved.mixer) if saved.mixed is None else saved.mixed
        grad = self.tensor.row_backward(prepared if grad is dy else grad, mixed, self.row.weight, deferred)
        del mixed
        grad, operand = self.mixer.backward(grad, saved.mixer, batch)
        if self.column.bias:
            self.column.bias.add_grad(grad.sum(0, dtype=torch.float32))
        del grad
        normed = self.norm.forward(saved.x).value if saved.normed is None else saved.normed
        return self.tensor.column_backward(operand, normed, self.column.weight, deferred)


@dataclass(frozen=True)
class Layer:
    attention: Branch
    mlp: Branch
    keeps_only_input: bool
    feeds_a_layer: bool
    """On the same stage. Its last addition is then left to that layer's first norm."""

    def forward(self, x: Tensor | Update, batch: MicroBatch) -> tuple[Tensor | Update, Tensor | list[BranchSaved]]:
        mixed, saved = self._until_last_gemm(x, batch)
        update = self.mlp.row_parallel(mixed, saved[-1], batch)
        return update if self.feeds_a_layer else add_branch(*update), saved[0].x if self.keeps_only_input else saved

    def backward(
        self, dy: Tensor, saved: Tensor | list[BranchSaved], batch: MicroBatch, deferred: DeferredWgrads | None
    ) -> Tensor:
        if isinstance(saved, Tensor):
            saved = self._until_last_gemm(saved, batch)[1]
        prepared: Operand = dy
        wgrads: list[DeferredWgrad] | None = None
        if deferred is not None:
            wgrads = []
            deferred.append(partial(self.mlp.tensor.add_deferred, wgrads))
        for branch, gemm in ((self.mlp, self.mlp.tensor.stream_gemm), (self.attention, PLAIN)):
            own = saved.pop()
            dy, prepared = branch.norm.backward(
                branch.backward(dy, prepared, own, batch, wgrads), own.x, own.scale, dy, gemm
            )
        return dy

    def _until_last_gemm(self, x: Tensor | Update, batch: MicroBatch) -> tuple[Operand, list[BranchSaved]]:
        """Recomputation can leave that one out."""
        mixed, attention_saved = self.attention.column_parallel(x, batch)
        mixed, mlp_saved = self.mlp.column_parallel(self.attention.row_parallel(mixed, attention_saved, batch), batch)
        return mixed, [attention_saved, mlp_saved]
