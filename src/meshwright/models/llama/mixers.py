"""What stands between a branch's two matrices: attention, or the gated activation. Neither involves the tensor group.

The branch decides whether a mixer's output is kept. Under selective recomputation, attention also redoes its QK norm.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from meshwright.comm.group import Group
from meshwright.models.llama.positions import Positions
from meshwright.ops.gemm import Gemm, Operand
from meshwright.ops.rope import HeadNorms, to_heads, to_heads_backward
from meshwright.ops.swiglu import swiglu, swiglu_backward
from meshwright.parallel.block import MicroBatch
from meshwright.parallel.context import ring_attention, ring_attention_backward
from meshwright.parallel.weight import Weight


class Mixer(Protocol):
    """What it hands to a GEMM, it also gives as that GEMM's operand."""

    def forward(self, projected: Tensor, batch: MicroBatch) -> tuple[Operand, Any]: ...

    def output(self, saved: Any) -> Tensor:
        """The value of what `forward` returned."""

    def backward(self, dy: Tensor, saved: Any, batch: MicroBatch) -> tuple[Tensor, Operand]: ...


@dataclass(frozen=True)
class Gate:
    gemm: Gemm

    def forward(self, projected: Tensor, batch: MicroBatch) -> tuple[Operand, Tensor]:
        return self.gemm.produce(swiglu, projected)[1], projected

    def output(self, saved: Tensor) -> Tensor:
        return swiglu(saved)

    def backward(self, dy: Tensor, saved: Tensor, batch: MicroBatch) -> tuple[Tensor, Operand]:
        return self.gemm.produce(swiglu_backward, dy, saved, is_grad=True)


class _AttentionSaved(NamedTuple):
    qkv: Tensor | None
    """Only QK norm needs it. A rotation can be undone without its input."""
    heads: tuple[Tensor, Tensor] | None
    out: Tensor
    lse: Tensor


@dataclass(frozen=True)
class Attention:
    gemm: Gemm
    ring: Group
    positions: Positions
    kv_heads: int
    window: int | None
    norm_weights: tuple[Weight, ...]
    """For q and k, or none."""
    norm_eps: float
    selective_recompute: bool

    def forward(self, projected: Tensor, batch: MicroBatch) -> tuple[Operand, _AttentionSaved]:
        heads = self._to_heads(projected, batch)
        out, lse = ring_attention(self.ring, *heads, self.positions.mask(batch, self.window))
        qkv = projected if self.norm_weights else None
        saved = _AttentionSaved(
            qkv, None if self.selective_recompute and qkv is not None else heads, out.contiguous(), lse
        )
        return self.gemm.prepare(self.output(saved)), saved

    def output(self, saved: _AttentionSaved) -> Tensor:
        return saved.out.flatten(2).flatten(0, 1)

    def backward(self, dy: Tensor, saved: _AttentionSaved, batch: MicroBatch) -> tuple[Tensor, Operand]:
        q, kv = self._to_heads(saved.qkv, batch) if saved.heads is None else saved.heads
        dq, dk, dv = ring_attention_backward(
            self.ring, dy.view_as(q), q, kv, saved.out, saved.lse, self.positions.mask(batch, self.window)
        )
        arguments = dq, dk, dv, self.positions.rotation(batch), self._norms(), saved.qkv
        (dqkv, norm_grads), operand = self.gemm.produce(to_heads_backward, *arguments, is_grad=True)
        for weight, grad in zip(self.norm_weights, norm_grads, strict=True):
            weight.add_grad(grad)
        return dqkv, operand

    def _to_heads(self, qkv: Tensor | None, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        assert qkv is not None
        return to_heads(qkv, self.kv_heads, self.positions.rotation(batch), self._norms())

    def _norms(self) -> HeadNorms | None:
        if not self.norm_weights:
            return None
        q_weight, k_weight = self.norm_weights
        return HeadNorms(q_weight.value, k_weight.value, self.norm_eps)
