"""The CPU's grouped GEMMs, with and without the spare rows that they take for oneDNN."""

import pytest
import torch

from meshwright.ops import cpu_gemm
from meshwright.ops.gemm import PLAIN
from meshwright.ops.grouped_gemm import Groups, grouped_mm, grouped_wgrad
from tests.ops.calls import assert_near, normal

CPU = torch.device("cpu")


@pytest.mark.parametrize("has_onednn", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("sizes", [[1, 2, 0, 530, 64, 3, 1], [33, 31], [0, 64, 0], [0, 0]], ids=str)
def test_each_row_meets_only_its_own_expert(sizes, dtype, tolerance, has_onednn, monkeypatch):
    monkeypatch.setattr(cpu_gemm, "has_feature", lambda name: has_onednn)
    x, dy, matrices = normal((sum(sizes), 24), (sum(sizes), 40), (len(sizes), 24, 40), dtype=dtype)
    groups, grad = Groups.of(sizes, CPU), torch.ones(matrices.shape)
    y = grouped_mm(x, matrices, groups)
    grouped_wgrad(grad, x, dy, groups)
    experts = zip(x.split(sizes), dy.split(sizes), y.split(sizes), matrices, grad, strict=True)
    for own_x, own_dy, own_y, matrix, own_grad in experts:
        assert_near(own_y, own_x.double() @ matrix.double(), tolerance)
        assert_near(own_grad, 1 + own_x.double().t() @ own_dy.double(), tolerance)


def test_onednn_sees_few_shapes_whatever_the_routing(monkeypatch):
    monkeypatch.setattr(cpu_gemm, "has_feature", lambda name: True)
    heights, dgrad = set(), PLAIN.dgrad
    monkeypatch.setattr(PLAIN, "dgrad", lambda x, *others: heights.add(len(x)) or dgrad(x, *others))
    monkeypatch.setattr(PLAIN, "wgrad", lambda grad, left, right: heights.update((len(left), len(right))))
    for size in range(2049):
        x, groups = torch.zeros(2048, 1), Groups.of([size, 2048 - size], CPU)
        grouped_mm(x, torch.zeros(2, 1, 1), groups)
        grouped_wgrad(torch.zeros(2, 1, 1), x, x, groups)
    assert heights == {*range(32, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128)}
