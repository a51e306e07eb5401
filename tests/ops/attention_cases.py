"""Attention written out in fp64, and the checks against it that every kernel must pass."""

import torch

from meshwright.ops.attention import attend, attend_backward, merge_attention
from tests.ops.calls import assert_near, moved, normal, wide

# Batch, positions, heads, KV heads, head_dim.
SHAPES = {
    "grouped": (2, 70, 6, 2, 16),
    "ungrouped": (2, 64, 3, 3, 8),
    "single-head": (1, 34, 1, 1, 8),
    "unaligned-head": (1, 10, 4, 1, 10),
}


def attention_inputs(shape, dtype=torch.float32):
    """dout, q, k and v."""
    batch, positions, heads, kv_heads, head_dim = shape
    return normal(*[(batch, positions, count, head_dim) for count in (heads, heads, kv_heads, kv_heads)], dtype=dtype)


def reference(dout, q, k, v, causal):
    """out, lse, dq, dk and dv."""
    q, k, v = wide(q, k, v)
    keys, values = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bqhk", q, keys) / q.shape[3] ** 0.5
    if causal:
        positions = torch.arange(q.shape[1])
        scores = scores.masked_fill(positions > positions[:, None, None], -torch.inf)
    out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), values)
    return out, scores.logsumexp(-1), *torch.autograd.grad(out, (q, k, v), dout.double())


def assert_whole_block_is_right(inputs, causal, tolerance, device="cpu"):
    dout, q, k, v = (tensor.to(device) for tensor in inputs)
    out, lse = attend(q, k, v, causal)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    assert_near((out, lse, *attend_backward(dout, q, k, v, out, lse, causal)), reference(*inputs, causal), tolerance)


def assert_merged_blocks_are_right(inputs, tolerance, device="cpu"):
    """As in a ring: each half meets its own keys under the mask, and the late half meets the early keys without."""
    dout, q, k, v = moved(inputs, device)
    early, late = slice(q.shape[1] // 2), slice(q.shape[1] // 2, None)
    out, lse = torch.empty_like(q, dtype=torch.float32), q.new_empty(q.shape[:3], dtype=torch.float32)
    for half in (early, late):
        out[:, half], lse[:, half] = attend(q[:, half], k[:, half], v[:, half], causal=True)
    block = attend(q[:, late], k[:, early], v[:, early], causal=False)
    merge_attention(out, lse, *block)
    out = out.to(q.dtype)
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    for rows, keys in ((early, early), (late, late), (late, early)):
        parts = attend_backward(
            dout[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[:, rows], causal=rows == keys
        )
        for total, part in zip((dq[:, rows], dk[:, keys], dv[:, keys]), parts, strict=True):
            total += part
    assert_near((out, lse, dq, dk, dv), reference(*inputs, causal=True), tolerance)
