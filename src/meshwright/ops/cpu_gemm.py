"""The CPU's GEMMs, where torch's own choice leaves much of the processor's rate unused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from meshwright.ops.choice import CHOICE, has_feature

FP32_KERNEL, BF16_WGRAD = "oneDNN fp32 GEMM", "oneDNN bf16 wgrad"
_LEAST_MULTIPLY_ADDS = 2**22
"""Below this, setting oneDNN up takes longer than the product."""
_BAND_ELEMENTS = 2**21
_LEAST_ROW_STEP, _STEPS_TO_DOUBLE = 32, 8


def kernel_for(dtype: torch.dtype) -> str | None:
    if dtype == torch.float32:
        name, is_able = FP32_KERNEL, has_feature("AuthenticAMD") and has_feature("avx512_bf16")
    else:
        name, is_able = BF16_WGRAD, has_feature("avx512_bf16") or has_feature("bf16")
    return name if is_able and CHOICE.allows(name) else None


def chosen(left: Tensor, right: Tensor) -> str | None:
    is_large = not left.is_cuda and left.numel() * right.shape[1] >= _LEAST_MULTIPLY_ADDS
    return kernel_for(left.dtype) if is_large else None


def spare_rows(matrix: Tensor) -> int:
    """The rows to add to an operand whose height changes from call to call, so that only a few heights occur.

    oneDNN generates a kernel for each new shape, which takes longer than a small expert's GEMM. It also keeps that
    kernel in the middle of some freed activation's block, so a trickle of new shapes makes the heap grow step by step.
    """
    if matrix.is_cuda or not kernel_for(matrix.dtype):
        return 0
    power_of_two_below = 2 ** len(matrix).bit_length() // 2
    return -len(matrix) % max(_LEAST_ROW_STEP, power_of_two_below // _STEPS_TO_DOUBLE)


@contextmanager
def fp32_on_onednn() -> Iterator[None]:
    """MKL keeps its widest kernels for Intel's processors, and torch takes oneDNN only if it may round to bf16.

    oneDNN makes use of that leave only on AMX, which AMD's processors lack. The self-check would see it if it did.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    usual, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = usual


@contextmanager
def without_onednn() -> Iterator[None]:
    """For fp8. Wherever there is AMX, torch gives that to oneDNN, which may have only its scalar reference kernel."""
    backend: Any = torch.backends.mkldnn
    usual, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = usual


def bf16_wgrad(grad: Tensor, dy: Tensor, x: Tensor) -> None:
    """The CPU has no bf16 GEMM with an fp32 result, so each product is rounded once. Their sum is fp32.

    It goes in bands of rows, so that no second gradient exists.
    """
    rows = max(1, _BAND_ELEMENTS // x.shape[1])
    for band, dy_band in zip(grad.split(rows), dy.split(rows, dim=1), strict=True):
        band += dy_band.t() @ x
