"""What each rank says of itself in the store, and a timer for what stops changing."""

import json
import time
from typing import NamedTuple

import torch.distributed as dist

DEFAULT_TIMEOUT_S = 10.0
_PATIENCE = 3


class Heartbeat(NamedTuple):
    number: int
    patient: bool
    """In a phase of unknown length, such as loading or compiling, where a native call can also hold up this beat."""
    entered: dict[str, tuple[int, str]]
    """By channel: how many exchanges the rank has entered there, and which was the last."""
    waiting_on: str | None
    """The channel."""
    location: str
    """Of the main thread."""
    process: tuple[str, int, int]
    """Host, parent's id, own id."""


def beat_period_s(timeout_s: float, world_size: int) -> float:
    """Longer in a large job, so that the store serves a bounded number of requests a second."""
    return max(min(0.5, timeout_s / 10), world_size / 2048)


def silence_limit_s(timeout_s: float, world_size: int, last: Heartbeat | None) -> float:
    limit_s = max(timeout_s, 4 * beat_period_s(timeout_s, world_size))
    return limit_s * _PATIENCE if last is None or last.patient else limit_s


def write_heartbeat(store: dist.Store, rank: int, beat: Heartbeat) -> None:
    store.set(f"heartbeat/{rank}", json.dumps(beat))


def read_heartbeat(store: dist.Store, rank: int) -> Heartbeat | None:
    key = f"heartbeat/{rank}"
    return Heartbeat(*json.loads(store.get(key))) if store.check([key]) else None


class Stillness:
    """How long a value has stayed the same. Time in which the observer itself was suspended does not count."""

    def __init__(self, period_s: float) -> None:
        self._longest_look_s = 4 * period_s
        self._value: object = None
        self._looked_at, self._still_s = time.monotonic(), 0.0

    def observe(self, value: object) -> float:
        now = time.monotonic()
        self._still_s = (
            self._still_s + min(now - self._looked_at, self._longest_look_s) if value == self._value else 0.0
        )
        self._value, self._looked_at = value, now
        return self._still_s
