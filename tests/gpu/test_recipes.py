"""Muon and a growing batch on the CUDA path."""

from dataclasses import replace

import pytest
import torch

from meshwright.spec.layout import Layout
from tests.support.cases import Case, assert_close_by_norm, observe, random_steps
from tests.support.muon import assert_matches_muon_oracle, muon_case, observe_states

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
