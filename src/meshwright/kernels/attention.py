"""One block of attention with its log-sum-exp, which is what a ring needs and the public API does not return.

This is the only module that calls private torch operators. Tensors are [batch, positions, heads, head_dim], and the
log-sum-exp is fp32 [batch, positions, heads].
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshwright.kernels.fusion import fused

Kernel = Literal["cpu", "cudnn", "flash", "efficient"]
_aten = torch.ops.aten
_HEAD_ALIGNMENT = 8
_EFFICIENT_LSE_ALIGNMENT = 32


def choose_kernel(q: Tensor, k: Tensor, causal: bool) -> Kernel:
    """The fastest that will do: cuDNN cannot repeat itself, and only the last takes fp32. Heads come first here."""
    if not q.is_cuda:
        return "cpu"
    # Ask as a training step would, so that any limit of the backward kernel counts too.
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    with torch.enable_grad():
        request = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, causal, True)
        if not torch.are_deterministic_algorithms_enabled() and torch.backends.cuda.can_use_cudnn_attention(request):
            return "cudnn"
        return "flash" if torch.backends.cuda.can_use_flash_attention(request) else "efficient"


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """In the one layout that every kernel takes."""
    # The CUDA kernels exist only for aligned heads, and channels of zeros change no product.
    if missing := -tensors[0].shape[-1] % _HEAD_ALIGNMENT:
        tensors = tuple(pad(tensor, (0, missing)) for tensor in tensors)
    # The CPU kernel reads a strided last dim as garbage. cuDNN's plans are cached by the strides of q, k and v alone,
    # so the others' must follow from their shapes, even along a dim of size 1, which `contiguous` leaves as it is.
    return [tensor.contiguous().view(-1).view(tensor.shape).transpose(1, 2) for tensor in tensors]


def _positions_first(x: Tensor, head_dim: int) -> Tensor:
    return x.transpose(1, 2)[..., :head_dim]


def _one_per_query_head(x: Tensor, heads: int) -> Tensor:
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[1], dim=2).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. A causal block must be square."""
    _, positions, heads, head_dim = q.shape
    scale = head_dim**-0.5
    q, k, v = _heads_first(q, k, v)
    match choose_kernel(q, k, causal):
        case "cpu":
            out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
        case "cudnn":
            out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
        case "flash":
            out, lse, *_ = _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
        case "efficient":
            k, v = _one_per_query_head(k, heads), _one_per_query_head(v, heads)
            out, lse, *_ = _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    return _positions_first(out, head_dim), lse.flatten(2)[:, :, :positions].transpose(1, 2)


def attend_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's part of dq, dk and dv, given the output and log-sum-exp over all blocks."""
    batch, positions, heads, head_dim = q.shape
    _, key_positions, kv_heads, _ = k.shape
    scale = head_dim**-0.5
    dout, q, k, v, out = _heads_first(dout, q, k, v, out)
    lse = lse.transpose(1, 2)
    # The CUDA kernels ask for a random seed and offset even without dropout.
    unused = torch.empty((), dtype=torch.int64, device=q.device)
    match choose_kernel(q, k, causal):
        case "cpu":
            dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                dout, q, k, v, out, lse, 0.0, causal, scale=scale
            )
        case "cudnn":
            # Always a copy: a slice that is contiguous already may lack the 16-byte alignment that cuDNN asks for.
            lse = lse.new_empty(batch, heads, positions, 1).copy_(lse[..., None])
            lengths = positions, key_positions
            dq, dk, dv = _aten._scaled_dot_product_cudnn_attention_backward(
                dout, q, k, v, out, lse, unused, unused, None, None, None, *lengths, 0.0, causal, scale=scale
            )
        case "flash":
            state, lengths = unused.new_empty(2, dtype=torch.uint64), (positions, key_positions)
            lse = lse.new_empty(batch, heads, positions).copy_(lse)
            dq, dk, dv = _aten._scaled_dot_product_flash_attention_backward(
                dout, q, k, v, out, lse, None, None, *lengths, 0.0, causal, state, unused, scale=scale
            )
        case "efficient":
            k, v = _one_per_query_head(k, heads), _one_per_query_head(v, heads)
            lse = pad(lse, (0, -positions % _EFFICIENT_LSE_ALIGNMENT), value=torch.inf).contiguous()
            dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
                dout, q, k, v, None, out, lse, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
            )
            dk, dv = (grad.unflatten(1, (kv_heads, -1)).sum(2) for grad in (dk, dv))
    return _positions_first(dq, head_dim), _positions_first(dk, head_dim), _positions_first(dv, head_dim)


@fused
def merge_attention(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the running softmax. `out` is fp32."""
    block_share = torch.sigmoid(block_lse - lse).unsqueeze(-1)
    return out + block_share * (block_out - out), torch.logaddexp(lse, block_lse)
