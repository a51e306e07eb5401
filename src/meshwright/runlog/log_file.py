"""A log of JSON lines that outlasts kills and full disks."""

import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright.retries import report_storage_trouble, retried
from meshwright.storage.files import Place

TAIL_BYTES = 2**18


def encode_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def whole_lines(lines: Iterable[bytes], end: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with the offset of its end. The first begins at `end`."""
    for line in lines:
        end += len(line)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if line.endswith(b"\n") and isinstance(record, dict):
            yield record, end


class Log(ABC):
    def __init__(self, path: Place, guard: Callable[[], None] = lambda: None) -> None:
        """`guard` raises if the log is no longer ours to write."""
        self.path, self._guard = path, guard
        self._backlog = bytearray()
        self._lock = threading.Lock()

    @property
    def unwritten(self) -> int:
        """How many of the last lines are still in this process alone."""
        return self._backlog.count(b"\n")

    def records(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self.scan())

    @abstractmethod
    def append(self, record: Mapping[str, Any]) -> None:
        """What cannot be written now is kept, and goes out with a later line. Training does not stop for a log."""

    @abstractmethod
    def sync(self) -> None: ...

    @abstractmethod
    def changed_at(self) -> float: ...

    @abstractmethod
    def tail(self) -> list[dict[str, Any]]:
        """The last few hundred, without reading the others."""

    @abstractmethod
    def cut(self, last_step: int | None = None) -> None:
        """Drop a line that a kill left unfinished and, given `last_step`, the lines of later steps."""

    @abstractmethod
    def scan(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line from that offset on, with the offset of its end."""


class LogFile(Log):
    path: Path

    def append(self, record: Mapping[str, Any]) -> None:
        try:
            with self._lock:
                was_failing = bool(self._backlog)
                self._backlog += encode_line(record)
                self._drain()
        except OSError as error:
            if not was_failing:
                report_storage_trouble(f"Cannot write {self.path}: {error.strerror}. Will try again.")

    @retried
    def sync(self) -> None:
        try:
            with self._lock:
                self._drain()
            with self.path.open("ab") as file:
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def changed_at(self) -> float:
        return self.path.stat().st_mtime

    def tail(self) -> list[dict[str, Any]]:
        start = max(0, self.path.stat().st_size - TAIL_BYTES) if self.path.exists() else 0
        return [record for record, _ in self.scan(start)]

    @retried
    def cut(self, last_step: int | None = None) -> None:
        ends = (end for record, end in self.scan() if last_step is None or record["step"] <= last_step)
        size = max(ends, default=0)
        if self.path.exists() and self.path.stat().st_size > size:
            os.truncate(self.path, size)

    def scan(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            yield from whole_lines(file, file.seek(start))

    def _drain(self) -> None:
        try:
            file = self.path.open("ab", buffering=0)
        except FileNotFoundError:
            self._guard()
            raise
        with file:
            # Only once it is open: if the folder is replaced after this, the lines go to the old file.
            self._guard()
            while self._backlog:
                del self._backlog[: file.write(self._backlog)]
