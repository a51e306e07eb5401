"""The weight gradient of a linear layer."""

import torch
from torch import Tensor


def accumulate_weight_grad(grad: Tensor, dy: Tensor, x: Tensor) -> None:
    """grad += dy.T @ x, where `grad` is fp32 and the product is never rounded to the inputs' precision."""
    if dy.is_cuda and dy.dtype != grad.dtype:
        torch.addmm(grad, dy.t(), x, out_dtype=grad.dtype, out=grad)
    else:
        grad.addmm_(dy.t().float(), x.float())
