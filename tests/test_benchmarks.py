"""The benchmarks compare like with like, and still run. Nothing here looks at a time."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.bare_step import BareStep, Shape, disagreement
from benchmarks.kernel_profile import microseconds_by_name
from benchmarks.pytorch_side import PyTorchStep
from tests.support.tiers import first_tier

SHAPE = Shape(32, 2, 96, heads=4, kv_heads=2, vocab=64, seq_len=16)


def _both_sides(device, settings):
    # With the usual eps, Adam turns the rounding of a gradient near zero into a step of full size.
    ours = BareStep(SHAPE, "train.global_batch=4", "optimizer.lr=1e-2", "optimizer.eps=1e-3", *settings.split())
    return [[side() for _ in range(3)] for side in (ours, PyTorchStep(ours, compiled=False))]


@pytest.mark.parametrize("settings", first_tier(["layout.dp=2 layout.zero=3", "layout.tp=2", "layout.pp=2"], every=3))
def test_stock_pytorch_does_the_same_work(pool, settings):
    for ours, theirs in pool.run(2, _both_sides, settings):
        assert disagreement(ours, theirs) < 1e-4


def test_a_profile_counts_each_moment_once():
    spans = [("inner", 2, 3), ("outer", 0, 10), ("overlapping", 8, 4), ("outer", 20, 1)]
    totals, span = microseconds_by_name([{"name": name, "ts": ts, "dur": dur} for name, ts, dur in spans])
    assert (+totals, span) == ({"outer": 11, "overlapping": 2}, 21)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_toy_size():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--tiny", "--steps", "1", "--settings", "--parts", "ring", "70b"]
    output = subprocess.check_output(command, text=True, timeout=200)
    assert "its share of unsplit" in output
    assert "COMPUTE ONLY" in output
