"""The gated activation, on the output of one matrix that holds the gate above the up projection."""

import torch
from torch import Tensor

from meshwright.ops.fusion import fused, fused_for_any_rows


@fused
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate).mul_(up).to(gate_up.dtype)


@fused
def swiglu_backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    dgate = torch.ops.aten.silu_backward(dy * up, gate)
    dup = torch.nn.functional.silu(gate).mul_(dy)
    return torch.cat([dgate.to(dy.dtype), dup.to(dy.dtype)], dim=-1)


@fused_for_any_rows
def weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """Each row times its routing weight. Weighting before the last GEMM spares keeping that one's result."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate).mul_(up).mul_(weights[:, None]).to(gate_up.dtype)


@fused_for_any_rows
def weighted_swiglu_backward(dy: Tensor, gate_up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate_up` and of `weights`, and the forward pass's result again."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    activated, weighted = torch.nn.functional.silu(gate), dy * weights[:, None]
    dgate, dup = torch.ops.aten.silu_backward(weighted * up, gate), weighted.mul_(activated)
    y = activated.mul_(up)
    dweights = (y * dy).sum(-1)
    return torch.cat([dgate.to(dy.dtype), dup.to(dy.dtype)], dim=-1), dweights, y.mul_(weights[:, None]).to(dy.dtype)
