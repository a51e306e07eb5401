"""GEMMs in fp8. Each operand is scaled by its own largest value, so no scale outlives its matrix.

The scales are powers of two, which round nothing. However a layout cuts a tensor, its elements round alike, apart from
those so far below the largest that they lose digits.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshwright.ops.choice import CHOICE
from meshwright.ops.cpu_gemm import without_onednn
from meshwright.ops.fusion import fused
from meshwright.ops.gemm import Cast, Operand, first_result

R = TypeVar("R")
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
SCALED_MM = "fp8 GEMM"
_ALIGNMENT = 16
_LEAST_MAGNITUDE = 2.0**-60
_SLACK = 1 + 2**-10
"""The scale then steps between two bf16 values, where no kernel's last bit decides. The cast rounds it off."""


@fused
def row_maxima(matrix: Tensor) -> Tensor:
    return matrix.abs().amax(1).float()


@fused
def with_row_maxima(first: Tensor, function: Callable[..., R], *args: Any) -> tuple[R, Tensor]:
    result = function(first, *args)
    return result, row_maxima(first_result(result))


@fused
def quantize(
    matrix: Tensor, maxima: Tensor, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The layouts asked for, and the scale. A value that is not finite spoils the scale, so saturation hides none."""
    scale = torch.exp2(torch.log2(maxima.amax().clamp(min=_LEAST_MAGNITUDE) / (_SLACK * torch.finfo(dtype).max)).ceil())
    height, width = matrix.shape
    elements = pad(matrix.float() / scale, (0, -width % _ALIGNMENT, 0, -height % _ALIGNMENT)).to(dtype)
    return elements.contiguous() if rows else None, elements.t().contiguous() if columns else None, scale


def cast(
    operand: Operand, is_grad: bool, rows: bool = True, columns: bool = True, maxima: Tensor | None = None
) -> Cast:
    if isinstance(operand, Cast):
        return operand
    maxima = row_maxima(operand) if maxima is None else maxima
    layouts = quantize(operand, maxima, GRADIENTS if is_grad else VALUES, rows, columns)
    return Cast(*layouts, (len(operand), operand.shape[1]), operand.dtype)


class Fp8Gemm:
    def prepare(self, matrix: Operand, is_grad: bool = False) -> Operand:
        return cast(matrix, is_grad)

    def produce(self, function: Callable[..., R], *args: Any, is_grad: bool = False) -> tuple[R, Operand]:
        result, maxima = with_row_maxima(args[0], function, *args[1:])
        return result, cast(first_result(result), is_grad, maxima=maxima)

    def fprop(self, x: Operand, weight: Operand, out: Tensor | None = None) -> Tensor:
        x, weight = cast(x, False, columns=False), cast(weight, False, columns=False)
        # Short accumulators are harmless in the forward pass, and faster.
        product = _product(x.rows, weight.rows, x.scale, weight.scale, x.dtype, fast=True)
        return _unpadded(product, len(x), len(weight), out)

    def dgrad(self, dy: Operand, weight: Operand, out: Tensor | None = None) -> Tensor:
        dy, weight = cast(dy, True, columns=False), cast(weight, False, rows=False)
        product = _product(dy.rows, weight.columns, dy.scale, weight.scale, dy.dtype)
        return _unpadded(product, len(dy), weight.shape[1], out)

    def wgrad(self, grad: Tensor, dy: Operand, x: Operand, rows: slice = slice(None), is_zero: bool = False) -> None:
        dy, x = cast(dy, True, rows=False), cast(x, False, rows=False)
        assert dy.columns is not None
        operands = dy.columns[: dy.shape[1]][rows], x.columns, dy.scale, x.scale, grad.dtype
        # The kernel cannot accumulate, so only a gradient's first term is spared the addition.
        if is_zero and grad.shape[1] % _ALIGNMENT == 0:
            _product(*operands, out=grad)
        else:
            grad += _product(*operands)[:, : grad.shape[1]]


def _unpadded(product: Tensor, rows: int, columns: int, out: Tensor | None) -> Tensor:
    return product[:rows, :columns].contiguous() if out is None else out.copy_(product[:rows, :columns])


def _product(
    left: Tensor | None,
    right: Tensor | None,
    left_scale: Tensor,
    right_scale: Tensor,
    dtype: torch.dtype,
    fast: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """left @ right.T, which is the one arrangement that the kernel has."""
    assert left is not None
    assert right is not None
    if not CHOICE.allows(SCALED_MM):
        return torch.mm(left.to(dtype) * left_scale, (right.to(dtype) * right_scale).t(), out=out)
    with nullcontext() if left.is_cuda else without_onednn():
        return torch._scaled_mm(left, right.t(), left_scale, right_scale, out_dtype=dtype, use_fast_accum=fast, out=out)
