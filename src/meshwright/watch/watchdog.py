"""A thread on every rank that notices a hang: a neighbour whose heartbeat stops, or a step that stops advancing."""

import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch.distributed as dist

from meshwright.comm.ledger import Ledger
from meshwright.retries import is_waiting
from meshwright.watch.heartbeat import (
    Hang,
    Heartbeat,
    StallTimer,
    beat_period_s,
    diagnose,
    read_heartbeat,
    silence_limit_s,
    write_heartbeat,
)

_PATIENT_LIMIT_S = 30 * 60.0
_SLOW_STEP_FACTOR = 5
_REMEMBERED_STEPS = 20
_STORAGE_WAITS = "storage waits"


def this_process() -> tuple[str, int, int]:
    return socket.gethostname(), os.getppid(), os.getpid()


class Watchdog:
    """It begins patient, and stays so until the first step, which compiles, is done."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout_s: float,
        on_hang: Callable[[Hang], None],
        on_beat: Callable[[], None],
    ) -> None:
        """The callbacks run in the watchdog's thread. `store` must be a connection that nothing else blocks."""
        self.ledger = Ledger()
        self._store, self._rank, self._world_size, self._timeout_s = store, rank, world_size, timeout_s
        self._on_hang, self._on_beat = on_hang, on_beat
        self._period_s = beat_period_s(timeout_s, world_size)
        self._beats = count()
        self._milestones, self._patient_phases, self._storage_waits = 0, 0, 0
        self._step_times_s: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._steps_seen, self._limit_s = 0, _PATIENT_LIMIT_S
        self._watched_thread = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join(self._period_s)

    def step_done(self, step_time_s: float) -> None:
        """Before a batch grows, the time is what this step would have taken with the next one's."""
        self._steps_seen += 1
        if self._steps_seen == 2:
            # The first step's time was mostly compilation.
            self._step_times_s.clear()
        self._step_times_s.append(step_time_s)
        self._limit_s = max(self._timeout_s, _SLOW_STEP_FACTOR * max(self._step_times_s))
        self._milestones += 1

    @property
    def _patient(self) -> bool:
        return self._steps_seen == 0 or self._patient_phases > 0

    @contextmanager
    def extended_timeout(self) -> Iterator[None]:
        """For work of unknown length. All ranks must enter it together, and leave it through a collective."""
        self._patient_phases += 1
        yield
        self._milestones, self._patient_phases = self._milestones + 1, self._patient_phases - 1

    def _watch(self) -> None:
        silence, stall, outage = (StallTimer(self._period_s) for _ in range(3))
        last_contact = 0
        while True:
            try:
                self._look(silence, stall)
                last_contact += 1
            except dist.DistError as error:
                if outage.observe(last_contact) > self._timeout_s:
                    self._on_hang(Hang(f"Rank {self._rank} has lost the job's store: {error}", []))
            if self._stopped.wait(self._period_s):
                return

    def _look(self, silence: StallTimer, stall: StallTimer) -> None:
        self._beat()
        neighbour = read_heartbeat(self._store, (self._rank + 1) % self._world_size)
        silent_s = silence.observe(neighbour and neighbour.number)
        patient = self._patient
        stalled_s = stall.observe((self._milestones, self.ledger.exchanges, patient, self._storage_waits))
        stall_limit_s = max(_PATIENT_LIMIT_S, self._limit_s) if patient else self._limit_s
        # One rank's excused wait holds up all the others.
        if is_waiting():
            self._store.add(_STORAGE_WAITS, 1)
        if stalled_s > stall_limit_s and (waits := self._store.add(_STORAGE_WAITS, 0)) != self._storage_waits:
            stalled_s, self._storage_waits = 0.0, waits
        suspicious = stalled_s > stall_limit_s or silent_s > silence_limit_s(
            self._timeout_s, self._world_size, neighbour
        )
        # One rank looks into it for all.
        if suspicious and self._store.add("hang", 1) == 1:
            earlier = self._read_all()
            for _ in range(3):
                time.sleep(self._period_s)
                self._beat()
            self._on_hang(diagnose(earlier, self._read_all(), max(silent_s, stalled_s)))

    def _read_all(self) -> list[Heartbeat | None]:
        return [read_heartbeat(self._store, rank) for rank in range(self._world_size)]

    def _beat(self) -> None:
        frame = sys._current_frames().get(self._watched_thread)
        location = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} ({frame.f_code.co_name})" if frame else "?"
        entered = {channel: (number, str(last)) for channel, (number, last) in self.ledger.entered.copy().items()}
        beat = Heartbeat(next(self._beats), self._patient, entered, self.ledger.waiting_on, location, this_process())
        write_heartbeat(self._store, self._rank, beat)
        self._on_beat()
