"""An event: one line of events.jsonl. Programs decide by its fields, and its message is for people."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshwright.watch.finding import Severity

_LARGEST = 1e100


@dataclass(frozen=True)
class Event:
    time: float
    kind: str
    severity: Severity
    message: str
    step: int
    """The step that it concerns, or else the steps that were done."""
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def ends_attempt(self) -> bool:
        return self.kind in ("finish", "stop", "failure", "hang") or bool(self.details.get("ended_attempt"))

    @property
    def awaits_restart(self) -> bool:
        """As the last word on an attempt: it was cut short, and not by something that would only happen again."""
        return self.kind not in ("finish", "stop") and not any(map(self.details.get, ("would_recur", "gave_up")))

    def figure(self, key: str) -> float | None:
        return number(self.details.get(key))

    def as_line(self) -> dict[str, Any]:
        """Batch scripts that earlier releases printed search for these keys as `json.dumps` spells them."""
        return {key: getattr(self, key) for key in ("time", "kind", "severity", "message", "step")} | {**self.details}


def number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else None


def read_events(lines: Iterable[Mapping[str, Any]]) -> Iterator[Event]:
    """A line without a time or a step, as earlier releases wrote some, has that of the line before it."""
    time, step = 0.0, 0
    for line in lines:
        time = number(line.get("time")) or time
        step = step if (own := number(line.get("step"))) is None else int(own)
        severity: Severity = line["severity"] if line.get("severity") in ("warning", "error") else "info"
        yield Event(time, str(line.get("kind", "")), severity, str(line.get("message", "")), step, line)


def latest(events: Sequence[Event], *kinds: str) -> Event | None:
    return next((event for event in reversed(events) if event.kind in kinds), None)


def last_word(events: Sequence[Event]) -> Event | None:
    """How the last attempt ended, or its `start` if it has not, or was killed."""
    return next((event for event in reversed(events) if event.kind == "start" or event.ends_attempt), None)


def is_a_restart(events: Sequence[Event]) -> bool:
    """Whether an attempt that begins now follows one that was cut short."""
    return (last := last_word(events)) is not None and last.awaits_restart


def kept(events: Sequence[Event]) -> list[Event]:
    """Without those of steps that a later attempt has undone."""
    remaining, restarted_at = [], math.inf
    for event in reversed(events):
        # What befell a checkpoint is not undone.
        remaining += [event] * (event.step <= restarted_at or event.kind.startswith("checkpoint_"))
        restarted_at = min(restarted_at, event.step) if event.kind == "start" else restarted_at
    return remaining[::-1]


def curve_begins_after(events: Sequence[Event]) -> int:
    """The step of the last change across which losses do not compare."""
    return change.step if (change := latest(events, "data_changed", "model_changed")) else 0


def open_divergence(events: Sequence[Event]) -> Event | None:
    turn = latest(kept(events), "divergence", "recovery")
    return turn if turn and turn.kind == "divergence" else None
