"""One block of attention with its log-sum-exp, which is what a ring needs and the public API does not return.

So it calls torch's private operators. Tensors are [batch, positions, heads, head_dim], and the log-sum-exp is fp32
[batch, positions, heads]. Packed tensors have one dim, of tokens, for the first two.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshwright.kernels.device import to_device
from meshwright.kernels.fusion import fused
from meshwright.spec.model import HEAD_ALIGNMENT

Kernel = Literal["cpu", "cudnn", "flash", "efficient"]
_aten = torch.ops.aten
_EFFICIENT_LSE_ALIGNMENT = 32


class Packing(NamedTuple):
    """Sequences of different lengths, end to end. None is empty."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    bounds: Tensor
    """On the device, int32 [2, sequences + 1]: where the queries of each begin, and where its keys do."""
    longest: tuple[int, int]

    @classmethod
    def of(cls, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> "Packing":
        bounds = torch.tensor([[0, *accumulate(side)] for side in (query_lengths, key_lengths)], dtype=torch.int32)
        # Told of single queries, flash attention takes its path for decoding, with another layout of the log-sum-exp.
        longest = max([2, *query_lengths]), max([2, *key_lengths])
        return cls(query_lengths, key_lengths, to_device(bounds, device), longest)

    def each(self, like_q: Sequence[Tensor], like_k: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Each sequence's part of these tensors, as a batch of one."""
        sides = (like_q, self.query_lengths), (like_k, self.key_lengths)
        return zip(*(x[None].split(lengths, dim=1) for side, lengths in sides for x in side), strict=True)


def choose_kernel(q: Tensor, k: Tensor, causal: bool, packed: bool = False) -> Kernel:
    """The fastest that will do: cuDNN cannot repeat itself, and only the last takes fp32. Heads come first here."""
    if not q.is_cuda:
        return "cpu"
    # Ask as a training step would, so that any limit of the backward kernel counts too.
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    with torch.enable_grad():
        request = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, causal, True)
        wants_cudnn = not packed and not torch.are_deterministic_algorithms_enabled()
        if wants_cudnn and torch.backends.cuda.can_use_cudnn_attention(request):
            return "cudnn"
        return "flash" if torch.backends.cuda.can_use_flash_attention(request) else "efficient"


def _aligned(*tensors: Tensor) -> list[Tensor]:
    """In the one layout that every kernel takes."""
    # The CUDA kernels exist only for aligned heads, and channels of zeros change no product.
    if missing := -tensors[0].shape[-1] % HEAD_ALIGNMENT:
        tensors = tuple(pad(tensor, (0, missing)) for tensor in tensors)
    # The CPU kernel reads a strided last dim as garbage. cuDNN's plans are cached by the strides of q, k and v alone,
    # so the others' must follow from their shapes, even along a dim of size 1, which `contiguous` leaves as it is.
    return [tensor.contiguous().view(-1).view(tensor.shape) for tensor in tensors]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in _aligned(*tensors)]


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


def attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, causal: bool) -> tuple[Tensor, Tensor]:
    """One call of flash attention's variable-length kernel. Where that cannot run, one call for each sequence."""
    if not _takes_flash(q, k, causal):
        out, lse = _joined([attend(own_q, own_k, own_v, causal) for own_q, own_k, own_v in packing.each([q], [k, v])])
        return out, lse
    head_dim = q.shape[-1]
    out, lse, *_ = _aten._flash_attention_forward(
        *_aligned(q, k, v), *packing.bounds, *packing.longest, 0.0, causal, False, scale=head_dim**-0.5
    )
    return out[..., :head_dim], lse.t()


def attend_packed_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, packing: Packing, causal: bool
) -> tuple[Tensor, ...]:
    if not _takes_flash(q, k, causal):
        parts = packing.each([dout, q, out, lse], [k, v])
        return _joined([attend_backward(dout, q, k, v, out, lse, causal) for dout, q, out, lse, k, v in parts])
    head_dim, lse = q.shape[-1], lse.new_empty(lse.t().shape).copy_(lse.t())
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.int64)
    tensors = (*_aligned(dout, q, k, v, out), lse, *packing.bounds)
    grads = _aten._flash_attention_backward(*tensors, *packing.longest, 0.0, causal, *no_dropout, scale=head_dim**-0.5)
    return tuple(grad[..., :head_dim] for grad in grads)


def _takes_flash(q: Tensor, k: Tensor, causal: bool) -> bool:
    """Asked of one token: the answer depends on the device, the precision and the heads."""
    one_q, one_k = _heads_first(q[None, :1], k[None, :1])
    return choose_kernel(one_q, one_k, causal, True) == "flash"


def _joined(results: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(parts, dim=1)[0] for parts in zip(*results, strict=True))


@fused
def merge_attention(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the running softmax. `out` is fp32."""
    block_share = torch.sigmoid(block_lse - lse).unsqueeze(-1)
    return out + block_share * (block_out - out), torch.logaddexp(lse, block_lse)
