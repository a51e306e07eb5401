"""The self-check, with faults planted in each kind of kernel."""

from unittest.mock import patch

import pytest
import torch

from meshwright.ops import attention, cpu_gemm, fusion
from meshwright.ops.checks import KernelChecks
from meshwright.ops.choice import CHOICE
from meshwright.ops.fp8 import Fp8Gemm
from meshwright.ops.loss import cross_entropy_in_place, logits_to_gradient
from meshwright.ops.swiglu import swiglu
from tests.ops.attention_cases import SHAPES, assert_merged_blocks_are_right, attention_inputs
from tests.ops.calls import assert_near, fused_calls, normal, outcome

HEADS = 4, 2, 16


def checks(dtype=torch.float32):
    return KernelChecks(torch.device("cpu"), dtype)


def refuse(*args, **keys):
    raise RuntimeError("No execution plans support the graph.\nA long trace follows.")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_kernels_pass(dtype):
    own = checks(dtype)
    assert own.attention(300, 300, HEADS, causal=True) == "CPU flash attention"
    assert own.gemms(256, 264, 300) == (cpu_gemm.kernel_for(dtype) or "torch.mm")
    assert own.fp8_gemms(40, 24, 50) == "fp8 GEMM"
    assert CHOICE.rejected == {}


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda dq, dk, dv: (dq, dk, 1.001 * dv), "differs from plain torch by 1.0e-03 of its result"),
        (lambda dq, dk, dv: (dq.index_fill(2, torch.tensor(5), torch.nan), dk, dv), "differs from plain torch by inf"),
        (refuse, "failed with RuntimeError: No execution plans support the graph."),
    ],
    ids=["wrong", "nan", "error"],
)
def test_a_bad_attention_backward_gives_way_to_the_next(spoil, fault):
    name = "_scaled_dot_product_flash_attention_for_cpu_backward"
    real = getattr(attention._aten, name)
    with patch.object(attention._aten, name, lambda *args, **keys: spoil(*real(*args, **keys))):
        assert checks().attention(40, 40, HEADS, causal=True) == "plain attention"
        assert CHOICE.rejected["CPU flash attention"].startswith(fault)
        assert_merged_blocks_are_right(attention_inputs((1, 600, *SHAPES["grouped"][2:])), 2e-6)


def test_a_wgrad_that_overwrites_is_rejected():
    with (
        patch.object(cpu_gemm, "has_feature", lambda _: True),
        patch.object(cpu_gemm, "bf16_wgrad", lambda grad, dy, x: grad.copy_(dy.t() @ x)),
    ):
        assert checks(torch.bfloat16).gemms(256, 256, 256) == "torch.mm"
    assert list(CHOICE.rejected) == ["oneDNN bf16 wgrad"]


def test_fp8_keeps_off_onednn_and_leaves_it_to_other_gemms():
    real, was_enabled = torch._scaled_mm, []

    def watched(*args, **keys):
        was_enabled.append(torch.backends.mkldnn.enabled)
        return real(*args, **keys)

    with patch.object(torch, "_scaled_mm", watched):
        Fp8Gemm().fprop(*normal((40, 24), (50, 24)))
    assert (was_enabled, torch.backends.mkldnn.enabled) == ([False], True)


def test_without_its_kernel_fp8_gives_the_same_numbers():
    x, weight = normal((40, 24), (50, 24))
    expected = Fp8Gemm().fprop(x, weight)
    with patch.object(torch, "_scaled_mm", refuse):
        assert checks().fp8_gemms(40, 24, 50) == "torch.mm on widened fp8"
        assert_near(Fp8Gemm().fprop(x, weight), expected)


@pytest.mark.parametrize(
    ("function", "miscompiled"),
    [
        (swiglu, lambda gate_up: swiglu.__wrapped__(gate_up).flip(0)),
        (swiglu, refuse),
        (logits_to_gradient, lambda logits, *rest: logits.zero_()),
        (cross_entropy_in_place, refuse),
    ],
)
def test_a_miscompiled_function_runs_plain_from_its_first_call_on(function, miscompiled):
    arguments = fused_calls(torch.float32)[function.__name__][1]
    expected, CHOICE.compile = outcome(function, arguments), True
    (own := checks()).compiled.add("another function")
    with patch.object(fusion, "compiled_form", lambda *_: miscompiled):
        with fusion.intercepting(own.compare_compiled):
            assert_near(outcome(function, arguments)[0], expected[0], 0)
        assert_near(outcome(function, arguments), expected, 0)
    assert list(CHOICE.rejected) == [function.__name__]


def test_a_bf16_loss_that_forgets_the_probabilities_is_rejected():
    def miscompiled(logits, labels, width, lse, weights):
        logits_to_gradient.__wrapped__(logits, labels, width, lse + 99, weights)

    CHOICE.compile, own = True, checks(torch.bfloat16)
    with (
        patch.object(fusion, "compiled_form", lambda plain, _: miscompiled if "gradient" in plain.__name__ else plain),
        fusion.intercepting(own.compare_compiled),
    ):
        own.loss(50_257, padding=47, is_split=True)
    assert (list(CHOICE.rejected), own.compiled) == (["logits_to_gradient"], {"logit_summary"})
