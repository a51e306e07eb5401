"""Random inputs for the kernels, and a call of every fused function in each form that the model uses."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from meshwright.models.llama.positions import rotation_table
from meshwright.models.llama.rope import Rope
from meshwright.ops.attention import add_block_gradients, merge_attention
from meshwright.ops.dropout import Dropout, token_keys
from meshwright.ops.fp8 import GRADIENTS, VALUES, quantize, row_maxima, with_row_maxima
from meshwright.ops.loss import cross_entropy_in_place, logit_summary, logits_to_gradient, soft_cap, soft_cap_backward
from meshwright.ops.norm import (
    add_branch,
    add_branch_and_norm,
    add_branch_backward,
    inverse_rms,
    rms_norm,
    rms_norm_backward,
)
from meshwright.ops.rope import HeadNorms, Rotation, to_heads, to_heads_backward
from meshwright.ops.routing import add_gated, add_gated_backward, routing_weights, routing_weights_backward, sum_copies
from meshwright.ops.swiglu import swiglu, swiglu_backward, weighted_swiglu, weighted_swiglu_backward
from meshwright.ops.update import StepScalars, adamw_pass


def normal(*shapes, dtype=torch.float32):
    """One tensor for each shape, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def wide(*tensors):
    """fp64 leaves, for autograd to serve as the reference."""
    return [tensor.double().requires_grad_() for tensor in tensors]


def assert_near(actual, expected, tolerance=1e-6):
    """Relative and by norm, tensor by tensor."""
    for index, (own, wanted) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        assert own.shape == wanted.shape
        error = (own.cpu().double() - wanted.double()).norm() / wanted.double().norm().clamp(min=1e-300)
        assert error <= tolerance, f"tensor {index} is off by {error:.2e}"


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tree)


def fused_calls(dtype):
    """By name, a function and its arguments. They are 2 sequences of 6 tokens, with 4 heads of 8 and 2 KV heads."""
    x, dy, skip, weight, bias, qkv, dq, dk, dv, q_weight, k_weight, logits = normal(
        *[(12, 32)] * 3, 32, 32, (12, 64), (2, 6, 4, 8), *[(2, 6, 2, 8)] * 2, 8, 8, (12, 101), dtype=dtype
    )
    out, lse, block_lse = normal((2, 6, 4, 8), (2, 4, 6), (2, 4, 6))
    dropout = Dropout(0.25, token_keys(0, 1, "mlp", torch.arange(2)[:, None], torch.arange(6)).flatten())
    rotation = rotation_table(Rope(), 8, torch.arange(6), torch.device("cpu"))
    by_token = Rotation(*(table[torch.arange(12).view(2, 6) % 5] for table in rotation[:2]))
    norms, labels = HeadNorms(q_weight, k_weight, 1e-6), torch.arange(-20, 124, 12)
    master, grad, first, second = normal(32, 32, 32, 32)
    moments = first, second.square()
    scalars = StepScalars(*map(torch.tensor, (0.01, 0.19, 0.0975, 1.5, False)))
    scores, dscores, dweights, gate = normal((12, 5), (12, 5), (12, 2), (12, 1))
    choice = scores.topk(2).indices
    return {
        "weighted_swiglu": (weighted_swiglu, (qkv, gate[:, 0].clone())),
        "weighted_swiglu_backward": (weighted_swiglu_backward, (dy, qkv, gate[:, 0].clone())),
        "routing_weights": (routing_weights, (scores, choice, True)),
        "routing_weights_backward": (routing_weights_backward, (dweights, scores, choice, True, dscores)),
        "routing_weights_backward-as-they-are": (routing_weights_backward, (dweights, scores, choice, False, None)),
        "sum_copies": (sum_copies, (x, torch.arange(12).flip(0).view(4, 3))),
        "add_gated": (add_gated, (x, dy, gate)),
        "add_gated_backward": (add_gated_backward, (dy, x, gate)),
        "rms_norm": (rms_norm, (x, weight, 1e-6)),
        "rms_norm_backward": (rms_norm_backward, (dy, x, weight, inverse_rms(x, 1e-6))),
        "rms_norm_backward-skip": (rms_norm_backward, (dy, x, weight, inverse_rms(x, 1e-6), skip)),
        "add_branch": (add_branch, (x, dy, None, None, 1.0)),
        "add_branch-bias-dropout": (add_branch, (x, dy, bias, dropout, 0.22)),
        "add_branch_backward": (add_branch_backward, (dy, dropout, 1.0)),
        "add_branch_and_norm": (add_branch_and_norm, (x, dy, bias, dropout, 1.0, weight, 1e-6)),
        "swiglu": (swiglu, (qkv,)),
        "swiglu_backward": (swiglu_backward, (dy, qkv)),
        "to_heads": (to_heads, (qkv, 2, rotation, None)),
        "to_heads-norms": (to_heads, (qkv, 2, rotation, norms)),
        "to_heads-documents": (to_heads, (qkv, 2, by_token, None)),
        "to_heads_backward-documents": (to_heads_backward, (dq, dk, dv, by_token, norms, qkv)),
        "to_heads_backward": (to_heads_backward, (dq, dk, dv, rotation, None, None)),
        "to_heads_backward-norms": (to_heads_backward, (dq, dk, dv, rotation, norms, qkv)),
        "merge_attention": (merge_attention, (out, lse.mT, dq[:, 3:], block_lse.mT[:, 3:])),
        "add_block_gradients": (add_block_gradients, (out, torch.stack([dk, dv]).float(), dq, dv[:, :3], dk[:, :3])),
        "quantize": (quantize, (qkv[:, :50], row_maxima(qkv), VALUES, True, True)),
        "quantize-transposed": (quantize, (qkv, row_maxima(qkv), GRADIENTS, False, True)),
        "row_maxima": (row_maxima, (qkv,)),
        "with_row_maxima": (with_row_maxima, (dy, swiglu_backward, qkv)),
        "with_row_maxima-norm": (with_row_maxima, (x, rms_norm, weight, 1e-6)),
        "adamw_pass": (adamw_pass, (master, grad, moments, weight.clone(), scalars, (0.9, 0.95), 1e-8, 0.1)),
        "soft_cap": (soft_cap, (logits, 2.0)),
        "soft_cap_backward": (soft_cap_backward, (logits.flip(0), logits, 2.0)),
        "to_heads-partial": (to_heads, (qkv, 2, rotation_table(Rope(fraction=0.5), 8, torch.arange(6), "cpu"), None)),
        "logit_summary": (logit_summary, (logits, labels, 101)),
        "cross_entropy_in_place": (cross_entropy_in_place, (logits, labels, 97, torch.ones(12) / 12)),
        "logits_to_gradient": (
            logits_to_gradient,
            (logits, labels, 101, logits.float().logsumexp(1), torch.ones(12) / 12),
        ),
    }


def outcome(function, arguments, device="cpu"):
    """The tensors returned and those among the first two arguments, which a function may overwrite."""
    arguments = moved(arguments, device)
    return [leaf for leaf in tree_leaves((function(*arguments), arguments[:2])) if torch.is_tensor(leaf)]
