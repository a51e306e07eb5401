"""Each rank's heartbeat in the store, and from all of them, the rank that a hung job is waiting for."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from meshwright.watch.finding import name_ranks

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


class StallTimer:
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


class Hang(NamedTuple):
    message: str
    frozen_processes: list[tuple[str, int, int]]


class _Lag(NamedTuple):
    """An exchange that `peer` has entered and `rank` has not. The most telling one sorts first."""

    peer_is_elsewhere: bool
    members: int
    rank: int
    peer: int
    exchange: str


def diagnose(earlier: Sequence[Heartbeat | None], later: Sequence[Heartbeat | None], still_s: float) -> Hang:
    """The two readings are a few beats apart."""
    frozen = [rank for rank, (old, new) in enumerate(zip(earlier, later, strict=True)) if old == new]
    beats = {rank: beat for rank, beat in enumerate(later) if beat}
    lags = _lags(beats, set(frozen))
    silent = [beats[rank].process for rank in frozen if rank in beats]
    if frozen and (holding_up := _holding_up(beats, frozen, lags)):
        frozen, lags = [], holding_up
    ahead = {lag.peer for lag in lags}
    # A rank that waits for another is a victim. On CUDA no host waits, but a victim has entered more than the culprit.
    behind = sorted({lag.rank for lag in lags}, key=lambda r: (beats[r].waiting_on is not None, r in ahead, r))
    if not frozen and not behind:
        where = f" Rank 0 is at {beats[0].location}." if 0 in beats else ""
        return Hang(f"No rank has advanced for {still_s:.0f} s, and none is behind another.{where}", [])

    rank = (frozen or behind)[0]
    if frozen:
        message = f"Rank {rank} has given no sign of life for {still_s:.0f} s."
    else:
        message = f"Rank {rank} has been stuck for {still_s:.0f} s at {beats[rank].location}."
    if lag := min((lag for lag in lags if lag.rank == rank), default=None):
        message += f" It never entered the {lag.exchange}, where rank {lag.peer} waits for it."
    if len(frozen) > 1:
        message += f" In all, {name_ranks(frozen)} are silent."
    return Hang(message, silent)


def _holding_up(beats: dict[int, Heartbeat], frozen: list[int], lags: list[_Lag]) -> list[_Lag]:
    """Where the silent ranks are behind nobody: the exchanges of theirs that a live rank stays out of, unhindered.

    A launch into a full CUDA queue can block with the GIL held, which silences the victim of a hang.
    """
    if not beats.keys() >= set(frozen) or any(lag.rank in frozen for lag in lags):
        return []
    live = {rank for rank, beat in beats.items() if rank not in frozen and beat.waiting_on is None}
    return [lag for lag in _lags(beats, set()) if lag.rank in live]


def _lags(beats: dict[int, Heartbeat], frozen: set[int]) -> list[_Lag]:
    members: dict[str, list[int]] = defaultdict(list)
    for rank, beat in beats.items():
        for channel in beat.entered:
            members[channel].append(rank)
    lags = []
    for channel, ranks in members.items():
        peer = max(ranks, key=lambda r: (r not in frozen, beats[r].entered[channel][0], beats[r].waiting_on == channel))
        count, exchange = beats[peer].entered[channel]
        lagging = [rank for rank in ranks if beats[rank].entered[channel][0] < count]
        lags += [_Lag(beats[peer].waiting_on != channel, len(ranks), rank, peer, exchange) for rank in lagging]
    return lags
