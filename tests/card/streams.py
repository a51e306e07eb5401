"""CUDA's streams and events as vector clocks, and the race checker that they make possible.

Kernels really run at their launch. The clocks say what a card would have guaranteed, and any two accesses to the same
bytes that they leave unordered, one of them a write, are a race.
"""

import itertools
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path


class Race(AssertionError):
    pass


def report(race):
    raise Race(race)


class _Thread(threading.local):
    def __init__(self):
        self.stream = None
        self.clock = Counter()
        """What this thread has waited for, and so what its next launch comes after."""


_thread, _numbers = _Thread(), itertools.count()
_on_their_way = []
"""Copies to the host that nobody has waited for: the stream, its tick, and what delivers the bytes."""


class Stream:
    def __init__(self, device=None, name=None):
        self.name, self.clock = name or f"side stream {next(_numbers)}", Counter()

    def wait_stream(self, other):
        self.clock |= other.clock

    def wait_event(self, event):
        self.clock |= event.clock

    def launch(self, name, reads, writes):
        """`reads` and `writes` are tensors on the card."""
        self.clock |= _thread.clock
        self.clock[self] += 1
        what = f"{name} at {_caller()} on the {self.name}"
        for tensor, is_write in [*((x, False) for x in reads), *((x, True) for x in writes)]:
            history, (start, stop) = tensor.untyped_storage().accesses, _extent(tensor)
            for (stream, low, high, wrote), (tick, earlier) in list(history.items()):
                if self.clock[stream] < tick and (wrote or is_write) and max(start, low) < min(stop, high):
                    report(f"{what} does not wait for {earlier}")
            history[self, start, stop, is_write] = self.clock[self], what

    def deliver_when_waited_for(self, deliver):
        _on_their_way.append((self, self.clock[self], deliver))


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self._is_timed, self._at = Counter(), enable_timing, None

    def record(self):
        self.clock, self._at = current_stream().clock.copy(), time.perf_counter()

    def synchronize(self):
        host_waits_for(self.clock)

    def elapsed_time(self, end):
        assert self._is_timed, "these events take no time"
        if not end.clock <= _thread.clock:
            report("The host reads the time of an event that it has not waited for")
        return 1e3 * (end._at - self._at)


DEFAULT_STREAM = Stream(name="default stream")


def current_stream(device=None):
    return _thread.stream or DEFAULT_STREAM


@contextmanager
def on_stream(stream):
    outer, _thread.stream = _thread.stream, stream
    try:
        yield
    finally:
        _thread.stream = outer


def host_waits_for(clock):
    _thread.clock |= clock
    for copy in [copy for copy in _on_their_way if copy[1] <= clock[copy[0]]]:
        _on_their_way.remove(copy)
        copy[2]()


def _extent(tensor):
    """From its first byte to the end of its last."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + span * tensor.itemsize * bool(tensor.numel())


def _caller():
    frame = sys._getframe()
    while any(folder in frame.f_code.co_filename for folder in ("/tests/card/", "/torch/")) and frame.f_back:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
