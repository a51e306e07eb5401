"""Where a rank's time goes, measured without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
