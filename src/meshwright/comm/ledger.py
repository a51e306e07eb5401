"""The record of every exchange between ranks, and of the time that a rank waits for them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch


class Stopwatch:
    """On CUDA it times the current stream, with events."""

    def __init__(self) -> None:
        self._device_type: str | None = None
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self, device: torch.device) -> Iterator[None]:
        """Outside this, it times nothing."""
        self._device_type = device.type
        yield
        self._device_type = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is inside counts only towards the timings that enclose it."""
        outer, self._device_type = self._device_type, None
        yield
        self._device_type = outer

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        if self._device_type == "cuda":
            began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            began.record()
            yield
            ended.record()
            self._events.append((name, began, ended))
        else:
            began_s = time.perf_counter()
            yield
            if self._device_type:
                self._seconds[name] += time.perf_counter() - began_s

    def take(self) -> Callable[[], dict[str, float]]:
        """What gives the seconds by name since the last `take`. Call it once the host has waited for the stream."""
        seconds, events = self._seconds, self._events
        self._seconds, self._events = defaultdict(float), []

        def read() -> dict[str, float]:
            while events:
                name, began, ended = events.pop()
                seconds[name] += began.elapsed_time(ended) / 1e3
            return seconds

        return read


Operation = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "reduce", "send", "receive"]


class Traffic(NamedTuple):
    group: str
    operation: Operation
    purpose: str

    def __str__(self) -> str:
        return f"{self.operation} of {self.purpose} over {self.group}"


class Ledger:
    """Calls and bytes by kind.

    A collective counts the bytes of its whole tensor, and a transfer counts at its sender. An all-to-all counts, in
    both directions, at the rank whose tokens travel, so that the routing does not change the figure.
    """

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
