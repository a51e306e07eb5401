import math

import pytest

from meshwright.config.settings import CheckpointSettings
from meshwright.config.units import format_duration, parse_duration
from meshwright.planner.checkpoints import estimate_mtbf_s
from meshwright.trainer.cadence import Cadence, History


def saves_in(steps, pause_s=0.5, flush_steps=2, slowdown_s=0.0, fails=False, **settings):
    """The steps at which a simulated run of one-second steps saves."""
    cadence, now, saves = Cadence(CheckpointSettings(**settings), 16_384, History(), now=0.0), 0.0, []
    for step in range(1, steps + 1):
        since = step - saves[-1] if saves else math.inf
        step_time_s = 1.0 + pause_s * (since == 1) + slowdown_s * (since <= flush_steps)
        now += step_time_s
        due = cadence.is_due(step, now)
        cadence.step_done(step_time_s)
        if since == flush_steps:
            cadence.save_ended(flush_steps, fails)
        if due:
            cadence.save_began(pause_s, now)
            saves.append(step)
    return saves


def test_auto_counts_the_pause_and_the_slowdown_while_flushing():
    assert saves_in(250, mtbf="10000s") == [3, 103, 203]
    assert saves_in(250, mtbf="10000s", slowdown_s=0.75) == [3, 201]


def test_auto_is_never_faster_than_storage():
    assert saves_in(100, mtbf="1s", flush_steps=40) == [3, 44, 85]


def test_a_failed_save_is_tried_again_within_ten_minutes():
    assert saves_in(1300, fails=True) == [3, 603, 1203]


def test_steps_and_durations():
    assert saves_in(25, every="10") == [10, 20]
    assert saves_in(130, every="1m", pause_s=0) == [60, 120]


def test_the_mtbf_is_llama_3s_until_the_run_proves_worse():
    hour = 3600
    assert estimate_mtbf_s(16_384) == pytest.approx(54 * 24 * hour / 419)
    assert estimate_mtbf_s(8, failures=0, trained_s=1000 * hour) == estimate_mtbf_s(8)
    assert estimate_mtbf_s(8, failures=1, trained_s=hour) == pytest.approx(25 * hour, rel=0.01)
    assert estimate_mtbf_s(16_384, failures=1000, trained_s=1000 * hour) == pytest.approx(hour, rel=0.01)


@pytest.mark.parametrize(
    "text",
    ["90m", "1.5h", "1h30m", " 1 Hour 30 minutes", "5400 s", "5.4e3s", "1 hour and 30 min", "0-01:30:00", "1:30:00"],
)
def test_spellings_of_a_duration(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["30", "", "-5m", "0s", "3 months", "1,5h", "1e999h", "5m soon", "1:30", "1s" * 60])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_durations_for_people():
    seconds = (0.0123, 90, 2545, 30_000, 10**8)
    assert [format_duration(s) for s in seconds] == ["12.3 ms", "90 s", "42.4 min", "8.33 h", "1,157 d"]
