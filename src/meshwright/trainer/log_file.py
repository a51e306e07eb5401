"""An append-only file of JSON lines that outlasts kills and full disks."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from meshwright.notices import tell


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._backlog = bytearray()
        self._lock = threading.Lock()

    def append(self, record: Mapping[str, Any]) -> None:
        """What cannot be written now is kept, and goes out with a later line. Training does not stop for a log."""
        with self._lock:
            was_failing = bool(self._backlog)
            self._backlog += json.dumps(record, allow_nan=False).encode() + b"\n"
            try:
                self._drain()
            except OSError as error:
                if not was_failing:
                    tell(f"warning: cannot write {self.path}: {error.strerror}. Will try again.")

    def sync(self) -> None:
        with self._lock:
            self._drain()
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def records(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._scan())

    def cut(self, last_step: int | None = None) -> None:
        """Drop a line that a kill left unfinished and, given `last_step`, the lines of later steps."""
        ends = (end for record, end in self._scan() if last_step is None or record["step"] <= last_step)
        size = max(ends, default=0)
        if self.path.exists():
            os.truncate(self.path, size)

    def _scan(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line, with the offset of its end."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            end = 0
            for line in file:
                end += len(line)
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(record, dict):
                    yield record, end

    def _drain(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._backlog:
                del self._backlog[: file.write(self._backlog)]
