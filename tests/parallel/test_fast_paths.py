"""Each path that exists for speed, against the plain one."""

from dataclasses import replace

import pytest
import torch

from meshwright.spec.layout import Layout
from tests.support.cases import Case, assert_close_by_norm, observe, random_steps, relative_errors
from tests.support.tiers import first_tier

STATE = ("weight", "exp_avg", "exp_avg_sq")


@pytest.mark.parametrize(
    ("layout", "precision"),
    first_tier(
        [
            (Layout(), "fp32"),
            (Layout(dp=2, zero=1), "bf16"),
            (Layout(tp=2, dp=2, zero=0), "fp32"),
            (Layout(dp=4, zero=3, zero_group=2), "fp32"),
        ],
        every=4,
    ),
    ids=str,
)
def test_the_one_pass_update_equals_the_plain_one(pool, model_folder, layout, precision):
    plain = Case(model_folder("qwen3"), layout, random_steps(3, batch=4), clip=0.5, precision=precision)
    expected, actual = observe(pool, plain), observe(pool, replace(plain, train={"one_pass_update": True}))
    # In bf16 a last bit of a master weight can tip the rounding of a working weight.
    tolerance = 1e-5 if precision == "fp32" else 2e-2
    assert min(expected.grad_norms) > plain.clip
    assert actual.losses == pytest.approx(expected.losses, rel=tolerance / 10)
    for kind in STATE:
        assert_close_by_norm(actual.tensors[kind], expected.tensors[kind], tolerance)
    assert not any(grad.any() for grad in actual.tensors["grad"].values())


def _skipped_update_changes(device, case):
    _, trainer = case.build(device)
    buckets = trainer.parameters.buckets
    for bucket in buckets:
        bucket.owned_grad.fill_(torch.nan)
    held = [*(buffer for buffers in trainer.state().values() for buffer in buffers), *(b.weights for b in buckets)]
    before = [buffer.clone() for buffer in held]
    trainer.optimizer.update(1, 1e-3, trainer.parameters.grad_norm(), skip=torch.tensor(True))
    return not all(map(torch.equal, held, before)) or not all(bucket.owned_grad.isnan().all() for bucket in buckets)


@pytest.mark.parametrize("one_pass", [False, True])
def test_a_skipped_update_keeps_the_state_and_the_evidence(pool, model_folder, one_pass):
    case = Case(model_folder("llama"), Layout(), clip=1.0, precision="bf16", train={"one_pass_update": one_pass})
    assert pool.run(1, _skipped_update_changes, case) == [False]


@pytest.mark.parametrize(
    "layout",
    first_tier(
        [
            Layout(),
            Layout(tp=4, tp_chunks=5),
            Layout(tp=2, sequence_parallel=False, recompute="full"),
            Layout(cp=2, dp=2, zero=3, zero_group=2),
            Layout(tp=2, pp=2, schedule="zero-bubble"),
        ],
        every=2,
    ),
    ids=str,
)
def test_fp8_stays_within_its_rounding_of_the_oracle(pool, model_folder, layout):
    case = Case(model_folder("llama"), layout, random_steps(1, batch=4), precision="fp8")
    observed, expected = observe(pool, case), case.expected()
    errors = relative_errors(observed.tensors["grad"], expected.grads)
    assert observed.losses == pytest.approx(expected.losses, rel=0.01)
    # The lower bound shows that the products were not bf16's.
    assert 0.05 < max(errors.values()) < 0.25
