"""How much of the attempts' wall time went into steps that were kept."""

from dataclasses import dataclass

import numpy as np

from meshwright.runlog.report.records import Run

RETURNS = ("restart", "resume")
# The next attempt may log these before it announces itself.
_BEFORE_A_START = ("checkpoint_damaged", "checkpoint_missing", "memory_damaged", "memory_lost", "storage")


@dataclass(frozen=True)
class Goodput:
    attempts: int
    wall_s: float
    kept_s: float
    redone_s: float
    """Estimated from the median step, because a restart drops the lines of the steps that it loses."""
    between_s: float
    """From the end of one attempt to the start of the next. It is no part of the wall time."""
    validation_s: float = 0.0

    @property
    def share(self) -> float:
        return self.kept_s / self.wall_s

    @property
    def other_s(self) -> float:
        return max(0.0, self.wall_s - self.kept_s - self.redone_s - self.validation_s)


@dataclass
class _Attempt:
    began: float
    last_heard: float
    from_step: float
    steps_lost: float = 0.0
    is_over: bool = False


def measure_goodput(run: Run) -> Goodput | None:
    attempts, steps = _attempts(run), run.metrics["step"]
    validating_s = np.nan_to_num(run.metrics["val_time_s"])
    elapsed_s = np.concatenate([[0.0], np.cumsum(np.nan_to_num(run.metrics["step_time_s"]) + validating_s)])
    typical_s = run.median("step_time_s") or 0.0
    wall_s = kept_s = redone_s = 0.0
    kept_until = float(run.step)
    for attempt in reversed(attempts):
        first, last = np.searchsorted(steps, [min(attempt.from_step, kept_until), kept_until], side="right")
        own_s, lost_s = float(elapsed_s[last] - elapsed_s[first]), attempt.steps_lost * typical_s
        # An attempt that was killed, or is still running, has lasted at least as long as its steps.
        lasted_s = max(attempt.last_heard - attempt.began, own_s if attempt.is_over else own_s + lost_s)
        wall_s, kept_s, redone_s = wall_s + lasted_s, kept_s + own_s, redone_s + min(lost_s, lasted_s - own_s)
        kept_until = min(kept_until, attempt.from_step)
    if wall_s <= 0:
        return None
    between_s = max(0.0, attempts[-1].last_heard - attempts[0].began - wall_s) if len(attempts) > 1 else 0.0
    validation_s = float(validating_s[steps > kept_until].sum())
    return Goodput(len(attempts), wall_s, kept_s - validation_s, redone_s, between_s, validation_s)


def _attempts(run: Run) -> list[_Attempt]:
    attempts: list[_Attempt] = []
    from_step, is_open = 0.0, False
    for event in run.events:
        if event.kind == "start":
            attempts.append(_Attempt(event.time, event.time, from_step))
            is_open = True
        elif event.kind in (*RETURNS, "branch"):
            from_step, is_open = event.step, False
            if attempts:
                attempts[-1].steps_lost = event.figure("steps_lost") or 0.0
        elif is_open and event.kind not in _BEFORE_A_START:
            attempts[-1].last_heard, attempts[-1].is_over = event.time, event.ends_attempt
            is_open = not event.ends_attempt
    return attempts
