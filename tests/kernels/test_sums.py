"""The two long sums: a weight's gradient over micro-batches, and the squares of a gradient."""

import pytest
import torch

from meshwright.kernels.linear import PLAIN
from meshwright.kernels.norm import sum_of_squares
from tests.kernels.calls import assert_near, normal


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weight_gradient_is_added_without_rounding(dtype):
    dy, x, before = normal((50, 20), (50, 9), (7, 9), dtype=dtype)
    grad = before.float().clone()
    PLAIN.add_weight_grad(grad, dy[:, 3:10], x)
    assert_near(grad, before + dy[:, 3:10].double().t() @ x.double())


def test_1024_equal_micro_gradients_give_1024_times_one():
    """A sum in bf16 would stop growing after 256 of them."""
    dy, x = normal((4, 7), (4, 9), dtype=torch.bfloat16)
    grad = torch.zeros(7, 9)
    for _ in range(1024):
        PLAIN.add_weight_grad(grad, dy, x)
    assert_near(grad, 1024 * dy.double().t() @ x.double(), 2e-5)


@pytest.mark.parametrize("size", [0, 64, 2**23])
def test_sum_of_squares_keeps_its_digits(size):
    flat = 1 + normal(size)[0]
    total = sum_of_squares(flat)
    assert total.dtype == torch.float64
    assert total.item() == pytest.approx(flat.double().square().sum().item(), rel=2e-7)
