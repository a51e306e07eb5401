"""The two long sums: a weight's gradient over micro-batches, and the squares of a gradient."""

import pytest
import torch

from meshwright.ops import cpu_gemm
from meshwright.ops.gemm import PLAIN
from meshwright.ops.update import sum_of_squares
from tests.ops.calls import assert_near, normal


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weight_gradient_is_added_without_rounding(dtype):
    dy, x, before = normal((50, 20), (50, 9), (7, 9), dtype=dtype)
    grad = before.float().clone()
    PLAIN.wgrad(grad, dy, x, slice(3, 10))
    assert_near(grad, before + dy[:, 3:10].double().t() @ x.double())


def test_1024_equal_micro_gradients_give_1024_times_one():
    """A sum in bf16 would stop growing after 256 of them."""
    dy, x = normal((4, 7), (4, 9), dtype=torch.bfloat16)
    grad = torch.zeros(7, 9)
    for _ in range(1024):
        PLAIN.wgrad(grad, dy, x)
    assert_near(grad, 1024 * dy.double().t() @ x.double(), 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-3)])
def test_large_gemms_on_the_cpu_round_a_product_once_at_most_and_never_the_sum(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(cpu_gemm, "_BAND_ELEMENTS", 100 * 128)
    dy, x, weight = normal((136, 250), (136, 128), (250, 128), dtype=dtype)
    grad = torch.zeros(250, 128)
    for _ in range(300):
        PLAIN.wgrad(grad, dy, x)
    assert_near(grad, 300 * dy.double().t() @ x.double(), tolerance + 1e-5)
    actual = PLAIN.fprop(x, weight), PLAIN.dgrad(dy, weight)
    assert_near(actual, (x.double() @ weight.double().t(), dy.double() @ weight.double()), tolerance)
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.parametrize("size", [0, 64, 2**23])
def test_sum_of_squares_keeps_its_digits(size):
    flat = 1 + normal(size)[0]
    total = sum_of_squares(flat)
    assert total.dtype == torch.float64
    assert total.item() == pytest.approx(flat.double().square().sum().item(), rel=2e-7)
