"""One rank's account of one step."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from meshwright.comm.ledger import Stopwatch


class Timings(NamedTuple):
    """In seconds."""

    compute: float = 0.0
    optimizer: float = 0.0
    tp: float = 0.0
    cp: float = 0.0
    pp: float = 0.0
    dp: float = 0.0
    ep: float = 0.0
    world: float = 0.0
    """Waiting for all ranks, at the norm."""
    data: float = 0.0
    own: float = 0.0
    """Compute and the optimizer, less the time in which other processes had the core."""
    preempted: float = 0.0


class StepTimer:
    def __init__(self, stopwatch: Stopwatch, device: torch.device) -> None:
        self._stopwatch, self._device, self._on_cpu = stopwatch, device, device.type == "cpu"
        self._data_s, self._cpu_s, self._preempted_s = 0.0, 0.0, 0.0

    @contextmanager
    def reading_data(self) -> Iterator[None]:
        began, preempted_s = time.perf_counter(), _preempted_s()
        yield
        self._data_s += max(0.0, time.perf_counter() - began - (_preempted_s() - preempted_s))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        cpu_s, preempted_s = time.thread_time(), _preempted_s()
        with self._stopwatch.running(self._device), self._stopwatch.timing("step"):
            yield
        self._cpu_s, self._preempted_s = time.thread_time() - cpu_s, _preempted_s() - preempted_s

    def take(self) -> Callable[[], Timings]:
        """What gives the timings of the step just run, at any time after the host has waited for it."""
        data_s, self._data_s = self._data_s, 0.0
        return partial(self._timings, self._stopwatch.take(), data_s, self._cpu_s, self._preempted_s)

    def _timings(
        self, read: Callable[[], dict[str, float]], data_s: float, cpu_s: float, preempted_s: float
    ) -> Timings:
        seconds = read()
        waits = (
            seconds["tp"] + seconds["kv"],
            seconds["cp"],
            seconds["pp"] + seconds["tied"],
            sum(seconds[kind + group] for kind in ("", "expert_") for group in ("data", "zero", "replica")),
            seconds["ep"] + seconds["sequence"],
            seconds["world"],
        )
        busy_s = seconds["step"] - sum(waits)
        own_s = max(cpu_s, busy_s - preempted_s) if self._on_cpu else busy_s
        preempted_s *= self._on_cpu
        return Timings(busy_s - seconds["optimizer"], seconds["optimizer"], *waits, data_s, own_s, preempted_s)


def _preempted_s() -> float:
    """How long this thread has been ready to run and had no core, by the kernel's account."""
    with suppress(OSError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return 0.0
