"""The record of every exchange between ranks."""

from collections import Counter
from typing import Literal, NamedTuple

from meshwright.comm.stopwatch import Stopwatch

Operation = Literal["all_reduce", "reduce_scatter", "all_gather", "reduce", "send", "receive"]


class Traffic(NamedTuple):
    group: str
    operation: Operation
    purpose: str

    def __str__(self) -> str:
        return f"{self.operation} of {self.purpose} over {self.group}"


class Ledger:
    """Calls and bytes by kind. A collective counts the bytes of its whole tensor; a transfer counts at its sender."""

    def __init__(self) -> None:
        self.calls: Counter[Traffic] = Counter()
        self.bytes: Counter[Traffic] = Counter()
        # For the watchdog. A channel is a group, or a pair for transfers: its members enter the same exchanges in turn.
        self.exchanges = 0
        self.entered: dict[str, tuple[int, Traffic | None]] = {}
        self.waiting_on: str | None = None
        self.stopwatch = Stopwatch()
        """It times each wait under its group's name."""

    def enter(self, channel: str, traffic: Traffic) -> None:
        self.exchanges += 1
        self.entered[channel] = (self.entered.get(channel, (0, None))[0] + 1, traffic)

    def record(self, traffic: Traffic, size_bytes: int) -> None:
        self.calls[traffic] += 1
        self.bytes[traffic] += size_bytes

    def clear(self) -> None:
        self.calls.clear()
        self.bytes.clear()
