"""The three GEMMs of a linear layer y = x @ weight.T: fprop, dgrad and wgrad."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from meshwright.ops import cpu_gemm
from meshwright.ops.choice import CHOICE

R = TypeVar("R")
FP32_WGRAD = "cuBLAS wgrad into fp32"


@dataclass(frozen=True)
class Cast:
    """A matrix in fp8, in the two layouts that its GEMMs read. Rows of either are padded with zeros."""

    rows: Tensor | None
    columns: Tensor | None
    """Transposed."""
    scale: Tensor
    """Times the elements, it gives the matrix."""
    shape: tuple[int, int]
    dtype: torch.dtype
    """Of the matrix, and of its products."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """A chunk for fprop or dgrad."""
        assert self.rows is not None
        chunk = self.rows[: len(self)][rows]
        return replace(self, rows=chunk, columns=None, shape=(len(chunk), self.shape[1]))


Operand = Tensor | Cast


def for_wgrad(operand: Operand) -> Operand:
    """What must be kept of an operand once only its wgrad is left."""
    return replace(operand, rows=None) if isinstance(operand, Cast) else operand


class Gemm(Protocol):
    """Each GEMM takes plain tensors too. Preparing an operand that two of them read saves work in fp8."""

    def prepare(self, matrix: Operand, is_grad: bool = False) -> Operand: ...

    def produce(self, function: Callable[..., R], *args: Any, is_grad: bool = False) -> tuple[R, Operand]:
        """Call a fused function, and prepare its first result while the kernel has it at hand."""

    def fprop(self, x: Operand, weight: Operand, out: Tensor | None = None) -> Tensor: ...

    def dgrad(self, dy: Operand, weight: Operand, out: Tensor | None = None) -> Tensor: ...

    def wgrad(self, grad: Tensor, dy: Operand, x: Operand, rows: slice = slice(None), is_zero: bool = False) -> None:
        """grad += (dy.T @ x)[rows], where `grad` is fp32. `is_zero` allows it to be overwritten."""


def first_result(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


class PlainGemm:
    """In the precision of the operands."""

    def prepare(self, matrix: Operand, is_grad: bool = False) -> Operand:
        return matrix

    def produce(self, function: Callable[..., R], *args: Any, is_grad: bool = False) -> tuple[R, Operand]:
        result = function(*args)
        return result, first_result(result)

    def fprop(self, x: Operand, weight: Operand, out: Tensor | None = None) -> Tensor:
        return _mm(plain(x), plain(weight).t(), out)

    def dgrad(self, dy: Operand, weight: Operand, out: Tensor | None = None) -> Tensor:
        return _mm(plain(dy), plain(weight), out)

    def wgrad(self, grad: Tensor, dy: Operand, x: Operand, rows: slice = slice(None), is_zero: bool = False) -> None:
        dy, x = plain(dy)[:, rows], plain(x)
        if cpu_gemm.chosen(dy, x) == cpu_gemm.BF16_WGRAD:
            cpu_gemm.bf16_wgrad(grad, dy, x)
        elif dy.is_cuda and dy.dtype != grad.dtype and CHOICE.allows(FP32_WGRAD):
            torch.addmm(grad, dy.t(), x, out_dtype=grad.dtype, out=grad)
        else:
            with _library_for(dy, x):
                grad.addmm_(dy.t().float(), x.float())


def plain(operand: Operand) -> Tensor:
    assert isinstance(operand, Tensor), "only the fp8 GEMMs read a cast"
    return operand


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor with zeros below it, up to that many rows."""
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def rows_to_round_up(rows: int, least_step: int = 1) -> int:
    """The rows to add to reach one of eight heights to the octave, for a library that prepares each shape anew."""
    return -rows % max(least_step, 2 ** rows.bit_length() // 16)


def _mm(left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
    with _library_for(left, right):
        return torch.mm(left, right, out=out)


def add_product(out: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    with _library_for(left, right):
        out.addmm_(left, right, alpha=scale)


def _library_for(left: Tensor, right: Tensor) -> AbstractContextManager[None]:
    return cpu_gemm.fp32_on_onednn() if cpu_gemm.chosen(left, right) == cpu_gemm.FP32_KERNEL else nullcontext()


PLAIN = PlainGemm()
