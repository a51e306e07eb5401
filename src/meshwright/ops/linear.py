"""A linear layer's weight as its GEMMs read it, with any adapter. LoRA's product with the weight is never formed.

In bf16, W + BA would round a small update away, and the adapter would then act otherwise in peft than in training.
"""

from typing import NamedTuple

from torch import Tensor

from meshwright.ops.gemm import PLAIN, Gemm, Operand, add_product


class LowRank(NamedTuple):
    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    scale: float


class Multiplier(NamedTuple):
    gemm: Gemm
    weight: Operand
    low_rank: LowRank | None = None

    def fprop(self, x: Operand, out: Tensor | None = None) -> Tensor:
        y = self.gemm.fprop(x, self.weight, out)
        if low := self.low_rank:
            add_product(y, PLAIN.fprop(x, low.a), low.b.t(), low.scale)
        return y

    def dgrad(self, dy: Operand, out: Tensor | None = None) -> Tensor:
        dx = self.gemm.dgrad(dy, self.weight, out)
        if low := self.low_rank:
            add_product(dx, PLAIN.dgrad(dy, low.b), low.a, low.scale)
        return dx
