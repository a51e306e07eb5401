"""The goodput of two tiers, against a simulation of a job's life."""

import random

import pytest

import meshwright
from meshwright import RunConfig
from meshwright.config.settings import CheckpointSettings
from meshwright.planner.checkpoints import BEYOND_MEMORY, RESTART_S, plan_saving

LLAMA_405B = ("model.source=llama3-405b", "data.seq_len=8192", "train.global_batch=2048", "checkpoint.mtbf=3h")


def simulated_goodput(tiers, mtbf_s, failures=40_000):
    """Work goes on between failures, less the saves, and each failure goes back to a save of the tier that survives."""
    chance, kept_s, wall_s = random.Random(0), 0.0, 0.0
    pace = 1 / (1 + sum(tier.cost_s / tier.interval_s for tier in tiers))
    for _ in range(failures):
        up_s = chance.expovariate(1 / mtbf_s)
        reached_s = kept_s + max(0, up_s - RESTART_S) * pace
        tier = tiers[0] if chance.random() < BEYOND_MEMORY else tiers[-1]
        kept_s, wall_s = reached_s - reached_s % tier.interval_s, wall_s + up_s
    return kept_s / wall_s


@pytest.mark.parametrize(("mtbf_s", "cost"), [(10_800, "3s"), (3600, "2s"), (86_400, "1m")])
def test_the_formulas_agree_with_a_simulation(mtbf_s, cost):
    settings = CheckpointSettings(cost=cost, mtbf=f"{mtbf_s}s")
    saving = plan_saving(settings, 5 * 10**12, 16_384, mtbf_s, step_s=1.0, training_s=1e7)
    both, alone = (simulated_goodput(tiers, mtbf_s) for tiers in ([saving.storage, saving.memory], [saving.storage]))
    assert 1 - saving.goodput_with_memory == pytest.approx(1 - both, rel=0.04)
    assert 1 - saving.goodput_without_memory == pytest.approx(1 - alone, rel=0.04)
    assert sum(saving.losses.values()) == pytest.approx(1 - both, rel=0.06)


def test_a_large_job_gets_the_tier_and_is_told_what_is_left():
    plan = meshwright.plan(RunConfig.load(None, *LLAMA_405B), "dgx-h100", devices=16_384)
    best, tier = plan.layouts[0], plan.layouts[0].memory_tier
    assert tier.is_used
    assert best.goodput == tier.goodput_with > tier.goodput_without
    assert best.step_time_s <= tier.interval_s < best.checkpoint_interval_s
    assert tier.node_bytes == pytest.approx(4 * 8 * 12 * 405.85e9 / 16_384, rel=1e-3)
    assert plan.notes[-1].startswith("Goodput is under 99%. Restarts take 1.1")
    assert plan.notes[-1].endswith("that alone rules 99% out.")


@pytest.mark.parametrize(("memory", "is_used"), [("auto", False), ("true", True), ("false", False)])
def test_a_small_job_gets_it_only_by_asking(memory, is_used):
    config = RunConfig.load(None, "model.source=llama3-1b", f"checkpoint.memory={memory}")
    best = meshwright.plan(config, "dgx-h100", devices=8).layouts[0]
    assert best.memory_tier.is_used == is_used
    assert (best.memory_tier.interval_s == best.step_time_s) == is_used
