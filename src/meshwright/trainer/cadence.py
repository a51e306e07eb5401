"""When to save. Rank 0 decides, and tells the others in its report of the step."""

import statistics
from collections import deque
from typing import NamedTuple, Self

from meshwright.config.settings import CheckpointSettings
from meshwright.config.units import format_duration, parse_duration
from meshwright.planner.checkpoints import BEYOND_MEMORY, checkpoint_interval_s, job_mtbf_s
from meshwright.runlog.folder import RunFolder

# One step to compile, and two to learn what a step takes.
_STEPS_BEFORE_TRIAL = 3
_RETRY_S = 600.0
_WORTH_TELLING = 1.5


class History(NamedTuple):
    """Of the run before this attempt, as one tier sees it."""

    failures: int = 0
    trained_s: float = 0.0
    share: float = 1.0
    """Of the fleet's failures, those that it has to answer for."""
    unsaved_steps: range = range(0)
    """Those that memory has brought back, and that it lacks."""
    unsaved_s: float = 0.0

    @classmethod
    def of(cls, folder: RunFolder, is_behind_memory: bool = False) -> Self:
        restarts = [event for event in folder.read_events() if event.kind == "restart"]
        times = {line["step"]: line["step_time_s"] for line in folder.metrics.records()}
        if not is_behind_memory:
            return cls(len(restarts), sum(times.values()))
        unsaved = range(max(folder.checkpoints.steps(), default=0) + 1, folder.step + 1)
        failures = sum(event.details.get("tier") != "memory" for event in restarts)
        return cls(failures, sum(times.values()), BEYOND_MEMORY, unsaved, sum(times.get(step, 0) for step in unsaved))


class Cadence:
    def __init__(self, settings: CheckpointSettings, devices: int, history: History, now: float) -> None:
        self._settings, self._devices, self._history, self._trained_s = settings, devices, history, history.trained_s
        self._saved_at, self._steps_seen = now - history.unsaved_s, 0
        self._quiet_steps_s: deque[float] = deque(maxlen=16)
        self._costs_s: deque[float] = deque(maxlen=5)
        self._flush_s, self._pause_s, self._slowdown_s = 0.0, 0.0, 0.0
        self._saving, self._failed = False, False
        self._told_s: float | None = None
        self._batch: int | None = None

    def is_due(self, step: int, now: float) -> bool:
        every = self._settings.every
        if isinstance(every, int):
            # A failure may have cut short the save of a step that memory has carried the run beyond.
            return any(each % every == 0 for each in (step, *(() if self._steps_seen else self._history.unsaved_steps)))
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

    def news(self, what: str = "Saving") -> str | None:
        """The reasoning behind `auto`, when it is new or its result has moved."""
        cost_s, interval_s, settings = self._cost_s(), self.interval_s(), self._settings
        if settings.every != "auto" or cost_s is None or interval_s is None:
            return None
        if self._told_s and 1 / _WORTH_TELLING < interval_s / self._told_s < _WORTH_TELLING:
            return None
        self._told_s = interval_s
        history = f"estimated for {self._devices} device(s) and {self._history.failures} failure(s) of this run"
        history += " that memory did not survive" * (self._history.share < 1)
        message = (
            f"{what} every {format_duration(interval_s)}: sqrt(2 * cost * MTBF), with a cost of "
            f"{format_duration(cost_s)} ({'given' if settings.cost else 'measured'}) and an MTBF of "
            f"{format_duration(self._mtbf_s())} ({'given' if settings.mtbf else history})"
        )
        return message + (", slowed to the time that storage takes for one." if interval_s == self._flush_s else ".")

    def _cost_s(self) -> float | None:
        if self._settings.cost:
            return parse_duration(self._settings.cost)
        return statistics.median(self._costs_s) if self._costs_s else None

    def _mtbf_s(self) -> float:
        return job_mtbf_s(self._settings, self._devices, self._history.failures, self._trained_s, self._history.share)
