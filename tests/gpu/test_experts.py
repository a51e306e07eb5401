"""Mixtures of experts on NCCL ranks that share one card: results, the grouped kernel, and where the host waits."""

from unittest.mock import patch

import pytest
import torch

from meshwright.ops.checks import KernelChecks
from meshwright.ops.choice import CHOICE
from meshwright.ops.grouped_gemm import GEMM_LOOP, GROUPED_KERNEL
from meshwright.spec.layout import Layout
from tests.card import libraries, tensors
from tests.support.cases import Case, assert_close_by_norm, assert_matches_balanced_oracle, observe, random_steps
from tests.support.mixtures import BIAS, SEQUENCE
from tests.support.tiers import first_tier

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
ALIGNED = {"moe_intermediate_size": 16, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("model", "moe", "layout"),
    first_tier(
        [
            ("qwen2-moe", SEQUENCE, Layout(tp=2, ep=2, recompute="selective")),
            ("mixtral", BIAS, Layout(dp=4, ep=2, zero=3, recompute="full")),
            ("granite-moe", SEQUENCE, Layout(cp=2, pp=2, ep=2, schedule="zero-bubble")),
            ("qwen3-moe", SEQUENCE, Layout(micro_batch=2)),
            ("deepseek_v3", BIAS, Layout(dp=2, ep=2)),
            ("gpt_oss", SEQUENCE, Layout(dp=2, ep=2, recompute="full")),
        ],
        every=6,
    ),
    ids=str,
)
def test_fp32_equals_the_oracle(ranks, mixture, model, moe, layout):
    # DeepSeek's router divides in place, and the emulated card does not keep the old value for autograd.
    folder = mixture(model, **{"norm_topk_prob": False} if model == "deepseek_v3" else {})
    case = Case(folder, layout, random_steps(batch=4), clip=0.5, moe=moe)
    assert_matches_balanced_oracle(ranks, case.opened(), 5e-5)


@pytest.mark.parametrize("layout", first_tier([Layout(dp=2, ep=2), Layout(dp=4, ep=4), Layout()], every=3), ids=str)
def test_bf16_with_empty_experts_and_an_empty_rank(ranks, mixture, layout):
    """Six experts get every token, so rounding cannot turn a choice. What the kernel leaves unwritten is NaN."""
    folder = mixture("qwen3-moe", router="starving", num_experts_per_tok=6, **ALIGNED)
    case = Case(folder, layout, random_steps(batch=4), precision="bf16")
    observed, expected = observe(ranks, case), case.expected()
    assert observed.losses == pytest.approx(expected.losses, rel=5e-3)
    experts = {name: grad for name, grad in observed.tensors["grad"].items() if "experts" in name}
    assert_close_by_norm(experts, {name: expected.grads[name] for name in experts}, 5e-2)
    assert not any(grad[-3:].any() for grad in experts.values())


def _waits_and_kernels(device, case):
    mesh, trainer = case.build(device)
    trainer.step(case.batch(mesh, 1)).loss.item()
    batch = case.batch(mesh, 2)
    libraries.calls.clear()
    with (
        patch.object(tensors, "wait_for_card", wraps=tensors.wait_for_card) as wait,
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        trainer.step(batch)
    return wait.call_count, libraries.calls["_grouped_mm"]


@pytest.mark.parametrize(
    ("model", "recompute", "gemms"),
    first_tier(
        [("qwen3-moe", "full", 7), ("qwen3-moe", "none", 6), ("olmoe", "full", 8), ("olmoe", "selective", 6)], every=4
    ),
)
def test_the_host_waits_once_a_layer_and_nothing_is_compiled_again(emulated_ranks, mixture, model, recompute, gemms):
    folder = mixture(model, **ALIGNED if model == "qwen3-moe" else {"intermediate_size": 16})
    layout = Layout(dp=2, ep=2, micro_batch=2, recompute=recompute)
    case = Case(folder, layout, random_steps(batch=4), precision="bf16", moe=SEQUENCE).opened()
    layers, waves = 2, 2
    # transformers' own code looks for packed sequences, for the embedding and for the head.
    waits = layers + 2 * (model == "olmoe")
    assert emulated_ranks.run(2, _waits_and_kernels, case) == [(waits, layers * waves * gemms)] * 2


def test_a_wrong_grouped_kernel_is_replaced(emulated):
    checks = KernelChecks(torch.device("cuda", 0), torch.bfloat16)
    assert checks.grouped_gemms(64, 32) == GROUPED_KERNEL
    with patch.object(libraries, "_grouped_gemm", lambda *args, real=libraries._grouped_gemm: real(*args).flip(0)):
        assert checks.grouped_gemms(64, 32) == GEMM_LOOP
    assert "differs from plain torch" in CHOICE.rejected[GROUPED_KERNEL]
