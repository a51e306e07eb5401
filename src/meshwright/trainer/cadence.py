"""When to save. Rank 0 decides, and tells the others in its report of the step."""

import statistics
from collections import deque

from meshwright.config.settings import CheckpointSettings
from meshwright.config.units import format_duration, parse_duration
from meshwright.planner.checkpoints import checkpoint_interval_s, estimate_mtbf_s

# One step to compile, and two to learn what a step takes.
_STEPS_BEFORE_TRIAL = 3
_RETRY_S = 600.0
_WORTH_TELLING = 1.5


class Cadence:
    def __init__(self, settings: CheckpointSettings, devices: int, failures: int, trained_s: float, now: float) -> None:
        """`failures` and `trained_s` are this run's history before this attempt."""
        self._settings, self._devices, self._failures, self._trained_s = settings, devices, failures, trained_s
        self._saved_at, self._steps_seen = now, 0
        self._quiet_steps_s: deque[float] = deque(maxlen=16)
        self._costs_s: deque[float] = deque(maxlen=5)
        self._flush_s, self._pause_s, self._slowdown_s = 0.0, 0.0, 0.0
        self._saving, self._failed = False, False
        self._told_s: float | None = None
        self._batch: int | None = None

    def is_due(self, step: int, now: float) -> bool:
        every = self._settings.every
        if isinstance(every, int):
            return step % every == 0
        if self._saving:
            return False
        if every != "auto":
            return now - self._saved_at >= parse_duration(every)
        if self._failed and now - self._saved_at >= _RETRY_S:
            return True
        if (interval_s := self.interval_s()) is None:
            return not self._failed and self._steps_seen + 1 >= _STEPS_BEFORE_TRIAL
        return now - self._saved_at >= interval_s

    def step_done(self, step_time_s: float, batch: int | None = None) -> None:
        """`batch` is the step's size during a ramp. Steps of another size say nothing of what a save costs."""
        if batch != self._batch:
            self._batch = batch
            self._quiet_steps_s.clear()
        self._steps_seen += 1
        self._trained_s += step_time_s
        if self._saving and self._quiet_steps_s:
            self._slowdown_s += step_time_s - statistics.median(self._quiet_steps_s)
        elif self._steps_seen > 1:
            self._quiet_steps_s.append(step_time_s)

    def save_began(self, pause_s: float, now: float) -> None:
        self._saved_at, self._pause_s, self._slowdown_s, self._saving = now, pause_s, 0.0, True

    def save_ended(self, flush_s: float, failed: bool) -> None:
        self._saving, self._failed = False, failed
        if not failed:
            # The pause falls within a step's time, so the slowdown includes it, but for noise.
            self._costs_s.append(max(self._pause_s, self._slowdown_s))
            self._flush_s = flush_s

    def interval_s(self) -> float | None:
        """None until the cost is known."""
        cost_s = self._cost_s()
        return None if cost_s is None else checkpoint_interval_s(cost_s, self._mtbf_s(), self._flush_s)

    def news(self) -> str | None:
        """The reasoning behind `auto`, when it is new or its result has moved."""
        cost_s, interval_s, settings = self._cost_s(), self.interval_s(), self._settings
        if settings.every != "auto" or cost_s is None or interval_s is None:
            return None
        if self._told_s and 1 / _WORTH_TELLING < interval_s / self._told_s < _WORTH_TELLING:
            return None
        self._told_s = interval_s
        history = f"estimated for {self._devices} device(s) and {self._failures} failure(s) of this run"
        message = (
            f"Saving every {format_duration(interval_s)}: sqrt(2 * cost * MTBF), with a cost of "
            f"{format_duration(cost_s)} ({'given' if settings.cost else 'measured'}) and an MTBF of "
            f"{format_duration(self._mtbf_s())} ({'given' if settings.mtbf else history})"
        )
        return message + (", slowed to the time that storage takes for one." if interval_s == self._flush_s else ".")

    def _cost_s(self) -> float | None:
        if self._settings.cost:
            return parse_duration(self._settings.cost)
        return statistics.median(self._costs_s) if self._costs_s else None

    def _mtbf_s(self) -> float:
        if self._settings.mtbf:
            return parse_duration(self._settings.mtbf)
        return estimate_mtbf_s(self._devices, self._failures, self._trained_s)
