"""Muon, LoRA, the z-loss and a growing batch on the CUDA path."""

from dataclasses import replace

import pytest
import torch

from meshwright.spec.layout import Layout
from tests.support.cases import Case, assert_close_by_norm, observe, random_steps
from tests.support.muon import assert_matches_muon_oracle, muon_case, observe_states
from tests.support.tuned import TunedCase, assert_matches_peft

pytestmark = pytest.mark.gpu


def test_muon_equals_the_reference(ranks, mixture):
    assert_matches_muon_oracle(ranks, muon_case(mixture("qwen3-moe"), Layout(dp=2, zero=0)))


def test_muon_in_bf16_keeps_the_direction_of_the_reference(ranks, model_folder):
    case = muon_case(model_folder("llama", num_hidden_layers=2), Layout(tp=2), random_steps(1, 4))
    exact, rounded = (observe_states(ranks, replace(case, precision=each))[0] for each in ("fp32", "bf16"))
    names = [name for name, param in case.spec.whole_params.items() if param.rule == "muon"]
    assert_close_by_norm(*({name: own[1][name] - own[0][name] for name in names} for own in (rounded, exact)), 0.25)


def _a_step_without_a_wait(device, case):
    mesh, trainer = case.build(device)
    trainer.step(case.batch(mesh, 1)).loss.item()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return trainer.step(case.batch(mesh, 2)).lr
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_host_does_not_wait_for_muon(ranks, model_folder):
    case = muon_case(model_folder("llama", num_hidden_layers=2), Layout(dp=2, zero=0), precision="bf16")
    assert ranks.run(2, _a_step_without_a_wait, case) == [case.config().optimizer.lr] * 2


def test_a_graph_follows_a_batch_that_grows(emulated_ranks, model_folder):
    plain = Case(model_folder("qwen3"), Layout(micro_batch=2), random_steps(1, batch=2) + random_steps(1, batch=6))
    expected, actual = (observe(emulated_ranks, case) for case in (plain, replace(plain, train={"cuda_graphs": True})))
    assert actual.grad_norms == expected.grad_norms


@pytest.mark.slow
def test_lora_equals_peft(ranks, mixture, tmp_path):
    case = TunedCase(mixture("qwen2-moe"), Layout(tp=2, dp=2, ep=2, zero=3), random_steps(batch=4), lora={"rank": 8})
    assert_matches_peft(ranks, case, tmp_path)


def test_a_graph_follows_the_adapters_and_the_host_does_not_wait_for_them(emulated_ranks, model_folder):
    source, train = model_folder("llama", num_hidden_layers=2), {"z_loss": 0.01}
    plain = TunedCase(source, Layout(), random_steps(3, 2), precision="bf16", train=train, lora={"rank": 8}).opened()
    graphed = replace(plain, train=train | {"cuda_graphs": True})
    assert observe(emulated_ranks, graphed).grad_norms == observe(emulated_ranks, plain).grad_norms
    assert emulated_ranks.run(1, _a_step_without_a_wait, plain) == [plain.config().optimizer.lr]
