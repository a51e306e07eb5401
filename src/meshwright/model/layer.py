"""A decoder layer: two branches of the form x + dropout(down(mix(up(norm(x))))), forward and backward."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.kernels.dropout import Dropout
from meshwright.kernels.residual import (
    add_branch,
    add_branch_and_norm,
    add_branch_backward,
    rms_norm,
    rms_norm_backward,
)
from meshwright.model.mixers import Mixer
from meshwright.model.positions import Positions
from meshwright.parallel.block import MicroBatch
from meshwright.parallel.tensor import TensorParallel
from meshwright.parallel.weight import Weight


@dataclass(frozen=True)
class StreamNorm:
    """RMSNorm on the residual stream."""

    weight: Weight
    eps: float
    tensor: TensorParallel

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.value, self.eps)

    def backward(self, dy: Tensor, x: Tensor, skip_grad: Tensor | None = None) -> Tensor:
        dx, weight_grad = rms_norm_backward(dy, x, self.weight.value, self.eps, skip_grad)
        self.weight.add_grad(weight_grad, self.tensor.stream_grad_share)
        return dx


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None


class _BranchSaved(NamedTuple):
    x: Tensor
    normed: Tensor | None
    mixer: Any


@dataclass(frozen=True)
class Branch:
    name: str
    norm: StreamNorm
    up: Linear
    mixer: Mixer
    down: Linear
    tensor: TensorParallel
    positions: Positions
    lean: bool

    def expand(self, x: Tensor, normed: Tensor, batch: MicroBatch) -> tuple[Tensor, _BranchSaved]:
        """As far as the mixer's output, which is all that the backward pass needs."""
        projected = self.tensor.column(normed, self.up.weight, len(batch.tokens))
        if self.up.bias:
            projected += self.up.bias.value
        mixed, saved = self.mixer.forward(projected, batch)
        return mixed, _BranchSaved(x, None if self.lean else normed, saved)

    def contract(self, mixed: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor | None, Dropout | None]:
        """The update to the stream, with the bias and dropout that `add_branch` is still to apply."""
        bias = self.down.bias.value if self.down.bias else None
        return self.tensor.row(mixed, self.down.weight), bias, self.positions.dropout(batch, self.name)

    def backward(self, dy: Tensor, saved: _BranchSaved, batch: MicroBatch) -> Tensor:
        dropout = self.positions.dropout(batch, self.name)
        grad = dy if dropout is None else add_branch_backward(dy, dropout)
        if self.down.bias:
            self.down.bias.add_grad(grad.sum(0, dtype=torch.float32), self.tensor.stream_grad_share)
        grad = self.tensor.row_backward(grad, self.mixer.output(saved.mixer), self.down.weight)
        grad = self.mixer.backward(grad, saved.mixer, batch)
        if self.up.bias:
            self.up.bias.add_grad(grad.sum(0, dtype=torch.float32))
        normed = self.norm.forward(saved.x) if saved.normed is None else saved.normed
        grad = self.tensor.column_backward(grad, normed, self.up.weight)
        return self.norm.backward(grad, saved.x, skip_grad=dy)


@dataclass(frozen=True)
class Layer:
    attention: Branch
    mlp: Branch
    keeps_only_input: bool

    def forward(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor | list[_BranchSaved]]:
        mixed, saved = self._expand_both(x, batch)
        return add_branch(saved[-1].x, *self.mlp.contract(mixed, batch)), x if self.keeps_only_input else saved

    def backward(self, dy: Tensor, saved: Tensor | list[_BranchSaved], batch: MicroBatch) -> Tensor:
        if isinstance(saved, Tensor):
            saved = self._expand_both(saved, batch)[1]
        dy = self.mlp.backward(dy, saved.pop(), batch)
        return self.attention.backward(dy, saved.pop(), batch)

    def _expand_both(self, x: Tensor, batch: MicroBatch) -> tuple[Tensor, list[_BranchSaved]]:
        """Everything but the last matrix product, which recomputation can leave out."""
        mixed, attention_saved = self.attention.expand(x, self.attention.norm.forward(x), batch)
        norm = self.mlp.norm
        x, normed = add_branch_and_norm(x, *self.attention.contract(mixed, batch), norm.weight.value, norm.eps)
        mixed, mlp_saved = self.mlp.expand(x, normed, batch)
        return mixed, [attention_saved, mlp_saved]
