"""Rank 0's side of the sinks: for each, a thread that starts its feeder, hears from it, and replaces it if it fails."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from meshwright.runlog.dashboards.sink import workspace
from meshwright.storage.files import Place

# Weights & Biases waits 90 s for its server, and then names the cause itself.
SILENCE_LIMIT_S = 180.0
CLOSING_LIMIT_S = 30.0
FIRST_RETRY_S, _LONGEST_RETRY_S = 60.0, 3600.0
_POLL_S = 0.1

Tell = Callable[[Literal["info", "warning"], str], None]


@contextmanager
def sinks_running(names: Sequence[str], run_dir: Place, resumed_step: int, tell: Tell) -> Iterator[None]:
    """metrics.jsonl must be cut back to `resumed_step`. Leaving waits for the sinks, unless it is by an error."""
    keepers = [_Keeper(name, run_dir, resumed_step, tell) for name in names]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    except BaseException:
        for keeper in keepers:
            keeper.let_go()
        raise
    deadline = time.monotonic() + CLOSING_LIMIT_S
    for keeper in keepers:
        keeper.close_by(deadline)
    for keeper in keepers:
        # A thread that is stuck in the storage is left behind.
        keeper.join(max(0.0, deadline - time.monotonic()) + 20 * _POLL_S)


class _SinkFailed(Exception):
    pass


class _Keeper(threading.Thread):
    def __init__(self, sink: str, run_dir: Place, resumed_step: int, tell: Tell) -> None:
        super().__init__(name=sink, daemon=True)
        self._run_dir, self._resumed_step, self._tell = run_dir, resumed_step, tell
        self._log = workspace(run_dir) / sink / "feeder.log"
        self._ending = threading.Event()
        self._deadline: float | None = None
        self._told_failure: str | None = None

    def close_by(self, deadline: float) -> None:
        self._deadline = deadline
        self._ending.set()

    def let_go(self) -> None:
        """The feeder finishes alone, as it would after a kill."""
        self._ending.set()

    def run(self) -> None:
        pause_s = FIRST_RETRY_S
        while True:
            is_last_try = self._ending.is_set()
            try:
                return self._keep_one_feeder()
            except (_SinkFailed, OSError) as error:
                self._report(str(error))
            has_ended = self._ending.wait(pause_s)
            if is_last_try or (has_ended and (self._deadline is None or time.monotonic() > self._deadline)):
                return
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    def _report(self, failure: str) -> None:
        if failure != self._told_failure:
            self._told_failure = failure
            outlook = "The next attempt sends" if self._ending.is_set() else "Training goes on, and a later try sends"
            message = f"The {self.name} sink failed: {failure.rstrip('.')}. {outlook} what it lacks. See {self._log}."
            self._tell("warning", message)

    def _keep_one_feeder(self) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                feeder = self._start_feeder(theirs.fileno())
            try:
                self._listen(ours)
            except (_SinkFailed, OSError):
                with suppress(ProcessLookupError):
                    os.killpg(feeder.pid, signal.SIGKILL)
                feeder.wait()
                raise
        # The library has a little tidying left, and after `let_go` the feeder ends itself.
        with suppress(subprocess.TimeoutExpired):
            feeder.wait(2 * CLOSING_LIMIT_S)

    def _start_feeder(self, descriptor: int) -> "subprocess.Popen[bytes]":
        self._log.parent.mkdir(exist_ok=True)
        arguments = map(str, (self.name, self._run_dir, self._resumed_step, descriptor))
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "meshwright.runlog.dashboards.feeder", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )

    def _listen(self, feeder: socket.socket) -> None:
        for news in self._news(feeder):
            if "failed" in news:
                raise _SinkFailed(news["failed"])
            if "opened" in news:
                self._told_failure = None
                self._tell("info", news["opened"])
            if "done" in news:
                return

    def _news(self, feeder: socket.socket) -> Iterator[dict[str, Any]]:
        feeder.settimeout(_POLL_S)
        unread, quiet_s, has_said_goodbye = b"", 0.0, False
        while not (self._ending.is_set() and self._deadline is None):
            if self._deadline is not None:
                if time.monotonic() > self._deadline:
                    raise _SinkFailed(f"it had not finished {CLOSING_LIMIT_S:g} s after the last step")
                if not has_said_goodbye:
                    has_said_goodbye = True
                    with suppress(OSError):
                        feeder.send(b".")
            try:
                heard = feeder.recv(2**16)
            except TimeoutError:
                if (quiet_s := quiet_s + _POLL_S) > SILENCE_LIMIT_S:
                    raise _SinkFailed(f"it has hung for {SILENCE_LIMIT_S:g} s") from None
                continue
            if not heard:
                raise _SinkFailed("its process has ended")
            *lines, unread = (unread + heard).split(b"\n")
            quiet_s = 0.0
            yield from map(json.loads, lines)
