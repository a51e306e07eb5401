"""Grouped GEMMs: consecutive rows, each run of them multiplied by its own expert's matrix."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.ops import cpu_gemm
from meshwright.ops.choice import CHOICE
from meshwright.ops.device import to_device
from meshwright.ops.gemm import PLAIN, pad_rows, rows_to_round_up

GROUPED_KERNEL, GEMM_LOOP = "torch._grouped_mm", "a GEMM for each expert"
_HAS_THE_KERNEL = (9, 10)
"""The major compute capabilities. Elsewhere torch itself loops, and makes the host wait to do so."""
_ALIGNMENT = 8
_LEAST_ROW_STEP = 32


class Groups(NamedTuple):
    """How many rows each expert has. They add up to all rows, so a kernel leaves none unwritten."""

    sizes: list[int]
    ends: Tensor

    @classmethod
    def of(cls, sizes: list[int], device: torch.device) -> "Groups":
        return cls(sizes, to_device(torch.tensor(list(accumulate(sizes)), dtype=torch.int32), device))

    def filled(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, and those."""
        stops = enumerate(zip(self.sizes, accumulate(self.sizes), strict=True))
        return ((expert, slice(stop - size, stop)) for expert, (size, stop) in stops if size)


def kernel_for(x: Tensor, other_width: int) -> str:
    if not (x.is_cuda and x.dtype == torch.bfloat16 and len(x) and CHOICE.allows(GROUPED_KERNEL)):
        return GEMM_LOOP
    is_aligned = x.shape[1] % _ALIGNMENT == other_width % _ALIGNMENT == 0
    is_built = torch.cuda.get_device_capability(x.device)[0] in _HAS_THE_KERNEL and not torch.version.hip
    return GROUPED_KERNEL if is_aligned and is_built else GEMM_LOOP


def grouped_mm(x: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    """[rows, inputs] by [experts, inputs, outputs]."""
    if kernel_for(x, matrices.shape[2]) == GROUPED_KERNEL:
        return torch._grouped_mm(x, matrices, groups.ends)
    out = x.new_empty(len(x), matrices.shape[2])
    for expert, rows in groups.filled():
        reach = slice(rows.start, rows.stop + spare_rows(x[rows]))
        if reach.stop <= len(x):
            # This saves two copies. The spare rows are those of later experts, which write over them.
            PLAIN.dgrad(x[reach], matrices[expert], out[reach])
        else:
            out[rows] = PLAIN.dgrad(_padded(x[rows]), matrices[expert])[: groups.sizes[expert]]
    return out


def grouped_wgrad(grad: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
    """grad[expert] += left[rows].T @ right[rows], where `grad` is fp32."""
    if kernel_for(left, right.shape[1]) == GEMM_LOOP:
        for expert, rows in groups.filled():
            PLAIN.wgrad(grad[expert], _padded(left[rows]), _padded(right[rows]))
        return
    products = torch._grouped_mm(left.t(), right, groups.ends)
    for expert, size in enumerate(groups.sizes):
        if not size:
            # The kernel may leave it unwritten (pytorch/pytorch#172439).
            products[expert].zero_()
    grad += products


def spare_rows(matrix: Tensor) -> int:
    """The rows to add to an operand whose height changes from call to call, so that only a few heights occur.

    oneDNN generates a kernel for each new shape, which takes longer than a small expert's GEMM. It also keeps that
    kernel in the middle of some freed activation's block, so a trickle of new shapes makes the heap grow step by step.
    """
    if matrix.is_cuda or not cpu_gemm.kernel_for(matrix.dtype):
        return 0
    return rows_to_round_up(len(matrix), _LEAST_ROW_STEP)


def _padded(matrix: Tensor) -> Tensor:
    return pad_rows(matrix, len(matrix) + spare_rows(matrix))
