"""One block of attention with its log-sum-exp, which is what a ring needs and the public API does not return.

This is the only module that calls private torch operators. Tensors are [batch, positions, heads, head_dim], and the
log-sum-exp is fp32 [batch, positions, heads].
"""

from typing import Literal

import torch
from torch import Tensor

from meshwright.kernels.fusion import fused

Kernel = Literal["cpu", "cudnn", "efficient"]
_aten = torch.ops.aten
_EFFICIENT_LSE_ALIGNMENT = 32


def choose_kernel(q: Tensor, k: Tensor, causal: bool) -> Kernel:
    """cuDNN wherever torch admits it. It takes no fp32, and is not deterministic. Heads come before positions here."""
    if not q.is_cuda:
        return "cpu"
    # torch applies the backward kernel's limits only to inputs that ask for a gradient.
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    with torch.enable_grad():
        request = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, causal, True)
        return "cudnn" if torch.backends.cuda.can_use_cudnn_attention(request) else "efficient"


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    # The CPU kernel reads a strided last dim as garbage, and cuDNN wants one layout for an output and its gradient.
    return [tensor.contiguous().transpose(1, 2) for tensor in tensors]


def _one_per_query_head(x: Tensor, heads: int) -> Tensor:
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[1], dim=2).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. A causal block must be square."""
    q, k, v = _heads_first(q, k, v)
    match choose_kernel(q, k, causal):
        case "cpu":
            out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal)
        case "cudnn":
            out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
        case "efficient":
            k, v = _one_per_query_head(k, q.shape[1]), _one_per_query_head(v, q.shape[1])
            out, lse, *_ = _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal)
    return out.transpose(1, 2), lse.flatten(2)[:, :, : q.shape[2]].transpose(1, 2)


def attend_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's part of dq, dk and dv, given the output and log-sum-exp over all blocks."""
    dout, q, k, v, out = _heads_first(dout, q, k, v, out)
    lse = lse.transpose(1, 2)
    # The CUDA kernels ask for a random seed and offset even without dropout.
    unused = torch.empty((), dtype=torch.int64, device=q.device)
    match choose_kernel(q, k, causal):
        case "cpu":
            dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                dout, q, k, v, out, lse, 0.0, causal
            )
        case "cudnn":
            lse, lengths = lse.contiguous().unsqueeze(-1), (q.shape[2], k.shape[2])
            dq, dk, dv = _aten._scaled_dot_product_cudnn_attention_backward(
                dout, q, k, v, out, lse, unused, unused, None, None, None, *lengths, 0.0, causal
            )
        case "efficient":
            heads, kv_heads = q.shape[1], k.shape[1]
            k, v = _one_per_query_head(k, heads), _one_per_query_head(v, heads)
            lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % _EFFICIENT_LSE_ALIGNMENT), value=torch.inf)
            dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
                dout, q, k, v, None, out, lse.contiguous(), unused, unused, 0.0, [True, True, True, False], causal
            )
            dk, dv = (grad.unflatten(1, (kv_heads, -1)).sum(2) for grad in (dk, dv))
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


@fused
def merge_attention(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the running softmax. `out` is fp32."""
    block_share = torch.sigmoid(block_lse - lse).unsqueeze(-1)
    return out + block_share * (block_out - out), torch.logaddexp(lse, block_lse)
