"""The matrix products of a linear layer, in the precision of their operands."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Multiply = Callable[[Tensor, Tensor | None], Tensor]
"""Takes some rows and, optionally, where to put their product."""


class Products(Protocol):
    """For y = x @ weight.T. The first two prepare the weight once, for any number of chunks of rows."""

    def output(self, weight: Tensor) -> Multiply: ...

    def input_grad(self, weight: Tensor) -> Multiply: ...

    def add_weight_grad(self, grad: Tensor, dy: Tensor, x: Tensor) -> None:
        """grad += dy.T @ x, where `grad` is fp32 and the product is never rounded to the inputs' precision."""


class PlainProducts:
    def output(self, weight: Tensor) -> Multiply:
        return lambda x, out: torch.mm(x, weight.t(), out=out)

    def input_grad(self, weight: Tensor) -> Multiply:
        return lambda dy, out: torch.mm(dy, weight, out=out)

    def add_weight_grad(self, grad: Tensor, dy: Tensor, x: Tensor) -> None:
        if dy.is_cuda and dy.dtype != grad.dtype:
            torch.addmm(grad, dy.t(), x, out_dtype=grad.dtype, out=grad)
        else:
            grad.addmm_(dy.t().float(), x.float())


PLAIN = PlainProducts()
