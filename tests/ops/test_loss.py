import pytest
import torch

from meshwright.ops.loss import cross_entropy_in_place, logit_summary, logits_to_gradient
from tests.ops.calls import assert_near, normal, wide


@pytest.mark.parametrize("starts", [[0], [0, 34, 100]], ids=["whole", "sliced"])
@pytest.mark.parametrize("spread", [1, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-3)])
def test_slices_of_the_vocabulary_give_cross_entropy(starts, spread, dtype, tolerance):
    logits = spread * normal((7, 101), dtype=dtype)[0]
    labels = torch.tensor([0, 33, 34, 99, 100, -100, 50])
    (leaf,) = wide(logits)
    expected = torch.nn.functional.cross_entropy(leaf, labels, reduction="none")
    slices = list(zip(logits.tensor_split(starts[1:], dim=1), starts, strict=True))

    summaries = torch.stack([logit_summary(part, labels - start, part.shape[1]) for part, start in slices])
    lse, counted = summaries[:, 0].logsumexp(0), labels != -100
    assert_near((lse - summaries[:, 1].sum(0)) * counted, expected)
    for part, start in slices:
        logits_to_gradient(part, labels - start, part.shape[1], lse, counted * 0.25)
    assert_near(logits, torch.autograd.grad(0.25 * expected.sum(), leaf), tolerance)
    assert not logits[~counted].any()


@pytest.mark.parametrize("spread", [1, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-3)])
def test_columns_of_padding_get_no_probability_and_no_gradient(spread, dtype, tolerance):
    logits, labels = spread * normal((4, 104), dtype=dtype)[0], torch.tensor([0, 100, -100, 50])
    (leaf,) = wide(logits)
    expected, counted = torch.nn.functional.cross_entropy(leaf[:, :101], labels, reduction="none"), labels != -100
    assert_near(cross_entropy_in_place(logits, labels, 101, counted * 0.25) * counted, expected)
    assert_near(logits, torch.autograd.grad(0.25 * expected.sum(), leaf), tolerance)
    assert not logits[:, 101:].any()
