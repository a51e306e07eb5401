"""The console: messages for the user, and the guard that keeps a closed or paused one from holding up training."""

import functools
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TextIO

_MOST_QUEUED_WRITES = 4096
_WRITE_WAIT_S, _LAST_WAIT_S = 0.05, 2.0


class Note(NamedTuple):
    """Something that the user should know of an input. A run logs it as an event."""

    message: str
    is_warning: bool = False

    def __str__(self) -> str:
        return "warning: " * self.is_warning + self.message


def tell(message: str) -> None:
    with suppress(OSError):
        print(f"{message}\n", end="", file=sys.stderr, flush=True)


class _Relay(io.TextIOBase):
    """A stream that a thread writes. It never fails or blocks: what is not read is dropped, oldest first."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._queue: deque[bytes] = deque(maxlen=_MOST_QUEUED_WRITES)
        # Its lock is reentrant, so a signal's handler may write.
        self._changed, self._is_busy, self._has_thread = threading.Condition(), False, False

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        data = str.encode(text, self.encoding, "backslashreplace")
        with self._changed:
            was_busy, self._is_busy = self._is_busy, True
            self._queue.append(data)
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._pump, name="console", daemon=True).start()
            self._changed.notify_all()
        if not was_busy:
            # So that a healthy console shows its lines in order, and before a kill.
            self.drain(_WRITE_WAIT_S)
        return len(text)

    def drain(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_busy, timeout_s)

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._is_busy = bool(self._queue)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                data = self._queue.popleft()
            # Past Python's buffer, whose failed flush at the exit would change the status.
            with suppress(OSError, ValueError):
                while data:
                    data = data[os.write(self.fileno(), data) :]


_relay_of = functools.cache(_Relay)


def guard_console() -> None:
    """From now on. A stream that the program has put in the console's place, as a notebook does, stays as it is."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            with suppress(OSError):
                stream.flush()
            setattr(sys, name, _relay_of(stream))


def drain_console() -> None:
    """Before the process ends."""
    for stream in (sys.stderr, sys.stdout):
        if isinstance(stream, _Relay):
            stream.drain(_LAST_WAIT_S)


@contextmanager
def guarded_console() -> Iterator[None]:
    streams = sys.stdout, sys.stderr
    guard_console()
    try:
        yield
    finally:
        drain_console()
        sys.stdout, sys.stderr = streams
