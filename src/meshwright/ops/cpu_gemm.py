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


def kernel_for(dtype: torch.dtype) -> str | None:
    if dtype == torch.float32:
        name, is_able = FP32_KERNEL, has_feature("AuthenticAMD") and has_feature("avx512_bf16")
    else:
        name, is_able = BF16_WGRAD, has_feature("avx512_bf16") or has_feature("bf16")
    return name if is_able and CHOICE.allows(name) else None


def chosen(left: Tensor, right: Tensor) -> str | None:
    is_large = not left.is_cuda and left.numel() * right.shape[1] >= _LEAST_MULTIPLY_ADDS
    return kernel_for(left.dtype) if is_large else None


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
