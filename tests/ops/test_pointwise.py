"""The backward functions are written out, so each is held against autograd in fp64."""

import pytest
import torch
from torch.nn import functional

from meshwright.ops.dropout import Dropout, drop
from meshwright.ops.norm import (
    add_branch_and_norm,
    add_branch_backward,
    rms_norm,
    rms_norm_backward,
)
from meshwright.ops.swiglu import swiglu, swiglu_backward
from tests.ops.calls import assert_near, normal, wide

# One rounding to bf16 is about 1.7e-3 by norm, so this leaves no room for arithmetic in bf16.
pytestmark = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-3)])


@pytest.mark.parametrize("shape", [(40, 24), (2, 10, 3, 24)], ids=["stream", "heads"])
def test_rms_norm(dtype, tolerance, shape):
    x, weight, dy, skip = normal(shape, 24, shape, shape, dtype=dtype)
    leaves = wide(x, weight)
    expected = functional.rms_norm(leaves[0], [24], leaves[1], eps=0.1)
    dx, dweight = torch.autograd.grad(expected, leaves, dy.double())
    normed, scale = rms_norm(x, weight, 0.1)
    assert_near(normed, expected, tolerance)
    assert_near(rms_norm_backward(dy, x, weight, scale)[0], dx, tolerance)
    with_skip, weight_grad = rms_norm_backward(dy, x, weight, scale, skip)
    assert_near(with_skip, dx + skip, tolerance)
    assert_near(weight_grad, dweight, 1e-6)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dropout", [None, Dropout(0.3, torch.arange(40))], ids=["kept", "dropout"])
def test_add_branch(dtype, tolerance, has_bias, dropout):
    x, branch, dy, bias, weight = normal(*[(40, 24)] * 3, 24, 24, dtype=dtype)
    mask = drop(torch.ones(40, 24, dtype=torch.float64), dropout)
    normed, scale, total = add_branch_and_norm(x, branch, bias if has_bias else None, dropout, 1.0, weight, 1e-5)
    assert total.dtype == normed.dtype == dtype
    assert_near(total, x + mask * (branch.double() + bias * has_bias), tolerance)
    assert_near((normed, scale), tuple(rms_norm(total, weight, 1e-5)), 0)
    assert_near(add_branch_backward(dy, dropout, 1.0), mask * dy, tolerance)


@pytest.mark.parametrize("spread", [1, 100])
def test_swiglu(dtype, tolerance, spread):
    gate_up, dy = normal((40, 74), (40, 37), dtype=dtype)
    gate_up *= spread
    (leaf,) = wide(gate_up)
    expected = functional.silu(leaf[:, :37]) * leaf[:, 37:]
    assert_near(swiglu(gate_up), expected, tolerance)
    assert_near(swiglu_backward(dy, gate_up), torch.autograd.grad(expected, leaf, dy.double()), tolerance)
