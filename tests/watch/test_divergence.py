"""Real runs on real text, the standard library's source: those that diverge are named, and healthy ones are not."""

import itertools
import math
import random
import sysconfig

import numpy as np
import pytest

from meshwright.trainer.watching import MOST_SPARED
from meshwright.watch.divergence import DivergenceWatcher
from tests.support.attempts import Run
from tests.support.program import read_lines, save_tokens
from tests.support.tiers import first_tier

LIBRARY = sysconfig.get_path("stdlib")
SLOW_CLIMB = "model.source=tiny optimizer.lr=1.5 optimizer.warmup_steps=300 train.global_batch=16 data.seq_len=64"


@pytest.fixture
def new_run(pool, model_folder, tmp_path):
    source = model_folder("llama", num_hidden_layers=2, vocab_size=257, initializer_range=0.02)
    usual = [f"model.source={source}", "model.init=random", f"data.train={LIBRARY}/email/*.py", "data.seq_len=32"]
    return lambda settings: Run(pool, tmp_path / "run", *usual, "train.global_batch=8", *settings.split())


def named(run, kind="divergence"):
    return [event["step"] for event in read_lines(run.path / "events.jsonl") if event["kind"] == kind]


def onset(losses, rise=0.1):
    """With hindsight: the last step at which the mean of the 9 around it was within this share of its best."""
    means = np.convolve(np.pad(losses, 4, "edge"), np.ones(9) / 9, "valid")
    return 1 + int(np.flatnonzero(means <= (1 + rise) * means.min())[-1])


def test_a_learning_rate_of_3_is_named(new_run):
    run = new_run("model.source=tiny optimizer.lr=3 train.steps=40").attempt()
    assert max(run.column("loss")) > 20
    assert named(run)[0] <= 30


@pytest.mark.slow
def test_a_slow_climb_is_named_across_restarts_and_a_checkpoint_before_it_is_spared(new_run):
    run = new_run(f"{SLOW_CLIMB} train.steps=260 checkpoint.every=10 checkpoint.keep=1")
    for step in range(17, 260, 17):
        run.attempt(stop_at=step)
    losses = run.attempt().column("loss")
    assert max(losses) > 10 > 3.3 > min(losses)
    # The curve depends on the processor's rounding, and may rest within its own noise of the best before it climbs.
    assert onset(losses) < named(run)[0] <= onset(losses, rise=0.25) + 15
    assert run.saved_steps()[0] <= onset(losses)
    assert len(run.saved_steps()) <= 1 + MOST_SPARED


@pytest.mark.parametrize("change", first_tier(["run.dir=branch", "train.global_batch=4", "data.seq_len=16"], every=3))
def test_a_blow_up_right_after_a_branch_or_a_change_is_named_and_can_be_undone(new_run, pool, change):
    run = new_run("optimizer.lr=3e-3 optimizer.schedule=constant checkpoint.every=2 checkpoint.keep=1 train.steps=64")
    run.attempt(stop_at=40)
    if change == "run.dir=branch":
        run, change = Run(pool, run.path.with_name("branch"), *run.settings), f"run.branch_from={run.path}"
    run.attempt(change, "optimizer.lr=1", "data.allow_change=true")
    assert (40 < named(run)[0] <= 55, run.saved_steps()[0]) == (True, 40)


RECIPES = [
    "optimizer.lr=3e-3",
    "optimizer.lr=1e-2 optimizer.warmup_steps=100 optimizer.schedule=wsd",
    "optimizer.lr=2e-2 optimizer.warmup_steps=0 optimizer.schedule=constant train.global_batch=1",
    "optimizer.lr=1e-5 model.dropout=0.1 train.global_batch=2",
    "optimizer.lr=1e-2 train.precision=bf16 train.global_batch=2 data.seq_len=16",
]
CHANGES = ["none", "a mixture with noise", "only noise", "a new warm-up"]


@pytest.mark.slow
@pytest.mark.parametrize(("change", "recipe"), list(itertools.product(CHANGES, RECIPES)))
def test_healthy_runs_raise_none(new_run, tmp_path, change, recipe):
    """Noise lifts the loss by as much as a divergence would."""
    run, noise = new_run(f"{recipe} train.steps=200 train.seed={len(change)}"), save_tokens(tmp_path / "n.npy", 10**5)
    then = {
        "none": [],
        "a mixture with noise": [f"data.train={LIBRARY}/email/*.py:1,{noise}:1", "data.allow_change=true"],
        "only noise": [f"data.train={noise}", "data.allow_change=true"],
        "a new warm-up": ["train.steps=260", "optimizer.warmup_steps=160"],
    }
    run.attempt(stop_at=100).attempt(*then[change], stop_at=150).attempt(*then[change])
    assert named(run) == []


def turns(losses):
    watcher = DivergenceWatcher()
    found = [watcher.see(step, loss, step == len(losses)) for step, loss in enumerate(losses, 1)]
    return [(finding.kind, finding.step) for finding in found if finding]


def simulated(seed, steps, noise):
    rng = random.Random(seed)
    return [3.2 + 2.4 * math.exp(-step / 20) + rng.gauss(0, noise) for step in range(steps)]


@pytest.mark.parametrize("seed", range(5))
def test_simulated_curves(seed):
    steady = simulated(seed, 600, 0.08)
    climb = [loss + 7.1 * max(0, step - 300) / 300 for step, loss in enumerate(steady)]
    ((kind, step),) = turns(climb)
    assert (kind, 300 < step <= 330) == ("divergence", True)
    for steps, kinds in ((3, []), (40, ["divergence", "recovery"])):
        assert [kind for kind, _ in turns([x + 4 * (300 <= n < 300 + steps) for n, x in enumerate(steady)])] == kinds
    assert turns([*steady, 9.0, 9.0, 9.0]) == [("divergence", 603)]
    assert turns(simulated(seed, 3000, 0.4)) == []
