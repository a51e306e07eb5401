"""Matrix products in fp8. Each operand is scaled by its own largest value, so no scale outlives its product.

The scales are powers of two, which round nothing. However a layout cuts a tensor, its elements round alike, apart from
those so far below the largest that they lose digits.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.kernels.fusion import fused
from meshwright.kernels.linear import Multiply

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_ALIGNMENT = 16
_LEAST_MAGNITUDE = 2.0**-60


class Scaled(NamedTuple):
    elements: Tensor
    """Row-major, and padded with zeros to what the kernel takes."""
    scale: Tensor
    """Times the elements, it gives the matrix."""


@fused
def quantize(matrix: Tensor, dtype: torch.dtype) -> Scaled:
    """A value that is not finite spoils the scale, and so is never hidden by saturation."""
    largest = matrix.abs().amax().float().clamp(min=_LEAST_MAGNITUDE)
    scale = torch.exp2(torch.log2(largest / torch.finfo(dtype).max).ceil())
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix.float() / scale, (0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT))
    return Scaled(padded.to(dtype).contiguous(), scale)


class Fp8Products:
    def output(self, weight: Tensor) -> Multiply:
        return partial(_multiply, VALUES, quantize(weight, VALUES), len(weight))

    def input_grad(self, weight: Tensor) -> Multiply:
        return partial(_multiply, GRADIENTS, quantize(weight.t(), VALUES), weight.shape[1])

    def add_weight_grad(self, grad: Tensor, dy: Tensor, x: Tensor) -> None:
        product = _product(quantize(dy.t(), GRADIENTS), quantize(x.t(), VALUES), grad.dtype)
        grad += product[: len(grad), : grad.shape[1]]


def _multiply(dtype: torch.dtype, weight: Scaled, columns: int, rows: Tensor, out: Tensor | None) -> Tensor:
    # Short accumulators are harmless in the forward pass, and faster.
    product = _product(quantize(rows, dtype), weight, rows.dtype, fast=dtype == VALUES)[: len(rows), :columns]
    return product.contiguous() if out is None else out.copy_(product)


def _product(left: Scaled, right: Scaled, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """left @ right.T, which is the one arrangement that the kernel has."""
    return torch._scaled_mm(
        left.elements, right.elements.t(), left.scale, right.scale, out_dtype=dtype, use_fast_accum=fast
    )
