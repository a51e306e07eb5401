"""Flash attention for x86, built when a run compiles. Tensors are as `attention._heads_first` makes them.

torch's kernel computes the masked half of every block of 512 keys, and uses bf16 arithmetic only on AMX. It is the one
large item of a CPU step that a library leaves slow.
"""

import ctypes
import functools
from importlib.resources import files

import torch
from torch import Tensor

from meshwright.ops.choice import CHOICE, has_feature

_TILE = 64


def takes(q: Tensor) -> bool:
    """A thread's task is a whole head, so it needs as many heads as threads."""
    has_arithmetic = has_feature("avx2") if q.dtype == torch.float32 else has_feature("avx512_bf16")
    is_better = has_arithmetic and not (q.dtype == torch.bfloat16 and has_feature("amx_bf16"))
    return (
        CHOICE.compiles_on(q.device) and is_better and q.shape[3] % _TILE == 0 and q.shape[1] >= torch.get_num_threads()
    )


def tiled_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    _call("forward", q, k, causal, scale, q, k, v, out, lse)
    return out, lse


def tiled_attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    batch, kv_heads, keys, head_dim = k.shape
    dq, sums = torch.empty_like(q), lse.new_zeros(2, batch, q.shape[1], keys + -keys % _TILE, head_dim)
    _call("backward", q, k, causal, scale, dout, q, k, v, out, lse.contiguous(), dq, *sums)
    dk, dv = sums[:, :, :, :keys].unflatten(2, (kv_heads, -1)).sum(3).to(k.dtype)
    return dq, dk, dv


def _call(name: str, q: Tensor, k: Tensor, causal: bool, scale: float, *tensors: Tensor) -> None:
    batch, heads, queries, head_dim = q.shape
    assert not causal or queries == k.shape[2], "a causal block must be square"
    shape = (ctypes.c_int64 * 7)(batch, queries, k.shape[2], heads, k.shape[1], causal, torch.get_num_threads())
    getattr(_library(head_dim, scale, q.dtype), name)(
        shape, *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
    )


@functools.cache
def _library(head_dim: int, scale: float, dtype: torch.dtype) -> object:
    """Built by Inductor's own compiler call, and kept in its cache."""
    from torch._inductor.codecache import CppCodeCache

    source = files("meshwright.ops").joinpath("tiled_attention.cpp").read_text()
    constants = f"constexpr int D = {head_dim};\nconstexpr float SCALE = {scale};\n"
    lanes, is_bf16 = 16 if has_feature("avx512dq") else 8, int(dtype == torch.bfloat16)
    return CppCodeCache.load(f"{constants}#define LANES {lanes}\n#define IS_BF16 {is_bf16}\n{source}")
