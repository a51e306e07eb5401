"""`status`: how a run stands, from its folder alone. It needs no access to the job."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from meshwright.config.batch_ramp import BatchSizes
from meshwright.config.units import format_duration
from meshwright.retries import retried
from meshwright.runlog.events import Event, kept, last_word, latest
from meshwright.runlog.folder import RunFolder
from meshwright.runlog.progress import RECENT_STEPS, step_time_s, time_left_s
from meshwright.storage.files import FRESH_EVERY_S

State = Literal["running", "stalled", "stopped", "failed", "finished"]

_FROZEN_S = 5 * FRESH_EVERY_S
_QUIET_S, _QUIET_STEPS = 60.0, 10
# Loading, compiling and writing the model.
_QUIET_OUTSIDE_STEPS_S = 30 * 60.0
# What settles a warning, if anything does. All but these are about one attempt, and the next one settles them.
_SETTLED_BY = {
    "divergence": "recovery",
    "spike": None,
    "checkpoint_damaged": None,
    "checkpoint_missing": None,
    "memory_damaged": None,
    "checkpoint_failed": "checkpoint",
}


@dataclass(frozen=True)
class Status:
    state: State
    reason: str | None
    """Why it has stalled or failed."""
    step: int
    steps: int | None
    loss: float | None
    val_loss: float | None
    eta_s: float | None
    """Of training that is left, at the recent pace."""
    last_save: dict[str, Any] | None
    warnings: list[dict[str, Any]]
    """The latest of each kind that is still open."""


@retried
def read_status(folder: RunFolder) -> Status:
    # Asked first, so that a job which ends meanwhile has its last event read.
    silent_s = folder.lock.silent_for_s()
    saves = folder.saved_steps() if not folder.lock.path.exists() else folder.checkpoints.steps()
    events, lines = folder.read_events(), folder.metrics.tail()
    step = max((line["step"] for line in lines), default=start.step if (start := latest(events, "start")) else 0)
    train = folder.stored_settings().get("train", {})
    steps, sizes = train["steps"] if isinstance(train.get("steps"), int) else None, _batch_sizes(train)
    state, reason = _state(folder, events, lines, silent_s, sizes, has_steps_left=step != steps)
    saved_at = {event.step: event.time for event in events if event.kind in ("checkpoint", "branch")}
    return Status(
        state,
        reason,
        step,
        steps,
        loss=lines[-1]["loss"] if lines else None,
        val_loss=_last_val_loss(folder, lines) if latest(events, "validation") else None,
        eta_s=time_left_s(lines[-RECENT_STEPS:], sizes, step, steps) if steps and lines else None,
        last_save={"step": saves[0], "time": saved_at.get(saves[0])} if saves else None,
        warnings=[
            {key: getattr(event, key) for key in ("kind", "severity", "step", "message")} for event in _open(events)
        ],
    )


def _batch_sizes(train: Mapping[str, Any]) -> BatchSizes:
    """A run.toml that was edited into nonsense costs only the ramp."""
    try:
        return BatchSizes(max(1, int(train["global_batch"])), train.get("batch_ramp", ()))
    except (KeyError, ValueError, TypeError, AttributeError):
        return BatchSizes(1)


def _last_val_loss(folder: RunFolder, tail: Sequence[Mapping[str, Any]]) -> float | None:
    lines = tail if any("val_loss" in line for line in tail) else folder.metrics.records()
    losses = [line["val_loss"] for line in lines if "val_loss" in line]
    return losses[-1] if losses else None


def _state(
    folder: RunFolder,
    events: Sequence[Event],
    lines: Sequence[Mapping[str, Any]],
    silent_s: float | None,
    sizes: BatchSizes,
    has_steps_left: bool,
) -> tuple[State, str | None]:
    last = last_word(events)
    if silent_s is None:
        if last is None or last.kind in ("finish", "stop"):
            return "finished" if last and last.kind == "finish" else "stopped", None
        if last.kind == "start":
            return "failed", "The job ended without a word: it was killed, or its node was lost."
        return "failed", last.message.partition("\n")[0]
    if silent_s > _FROZEN_S:
        return "stalled", f"The job has given no sign of life for {format_duration(silent_s)}."
    if last and last.kind == "start":
        own = [line for line in lines[-RECENT_STEPS:] if line["step"] > last.step]
        upcoming = max(sizes.of(own[-1]["step"] + 1), own[-1].get("global_batch", 0)) if own else 0
        longest_s = max((step_time_s(line, sizes, upcoming) + line.get("val_time_s", 0) for line in own), default=0)
        limit_s = max(_QUIET_S, _QUIET_STEPS * longest_s) if own and has_steps_left else _QUIET_OUTSIDE_STEPS_S
        if (quiet_s := time.time() - (folder.metrics.changed_at() if own else last.time)) > limit_s:
            return "stalled", f"No step has ended for {format_duration(quiet_s)}."
    return "running", None


def _open(events: Sequence[Event]) -> list[Event]:
    still_open: dict[str, Event] = {}
    for event in kept(events):
        still_open = {kind: each for kind, each in still_open.items() if _SETTLED_BY.get(kind, "start") != event.kind}
        if event.severity != "info" and not event.ends_attempt:
            still_open[event.kind] = event
    return list(still_open.values())
