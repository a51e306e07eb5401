"""From all ranks' heartbeats to the rank that a hung job is waiting for."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from meshwright.watch.finding import name_ranks
from meshwright.watch.heartbeat import Heartbeat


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
