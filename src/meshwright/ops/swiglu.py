"""The gated activation, on the output of one matrix that holds the gate above the up projection."""

import torch
from torch import Tensor

from meshwright.ops.fusion import fused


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
