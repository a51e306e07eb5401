"""The gated activation, on the output of one matrix that holds the gate above the up projection."""

import torch
from torch import Tensor

from meshwright.kernels.fusion import fused


@fused
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)


@fused
def swiglu_backward(dy: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    sigmoid = torch.sigmoid(gate)
    dup = dy * gate * sigmoid
    dgate = dy * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([dgate.to(dy.dtype), dup.to(dy.dtype)], dim=-1)
