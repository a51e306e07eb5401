"""A log in an object store, which cannot append.

It is a row of objects: NAME, then NAME.1 and so on, each begun when the one before is full. A thread rewrites the last
one by a conditional put, so that no step waits for the store, and no process writes over another's lines.
"""

import io
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from meshwright.errors import FolderLost, StorageFault
from meshwright.retries import report_storage_trouble
from meshwright.runlog.log_file import TAIL_BYTES, Log, encode_line, whole_lines
from meshwright.storage.objects import ObjectPath, ObjectStat

PART_BYTES = 2**18
# Google's store takes one write a second to a key.
PAUSE_S = 1.5


class _Part(NamedTuple):
    number: int
    content: bytes = b""
    seen: ObjectStat | None = None


class ObjectLog(Log):
    path: ObjectPath

    def __init__(self, path: ObjectPath, guard: Callable[[], None] = lambda: None) -> None:
        super().__init__(path, guard)
        self._writing, self._is_flushing = threading.Lock(), False
        self._last: _Part | None = None
        self._lost: FolderLost | None = None

    def append(self, record: Mapping[str, Any]) -> None:
        if self._lost:
            raise self._lost
        with self._lock:
            self._backlog += encode_line(record)
            was_flushing, self._is_flushing = self._is_flushing, True
        if not was_flushing:
            threading.Thread(target=self._flush, name="log", daemon=True).start()

    def sync(self) -> None:
        with self._writing:
            if not (lines := bytes(self._backlog)):
                return
            self._guard()
            while not self._add(lines):
                self._last = None
            with self._lock:
                del self._backlog[: len(lines)]

    def changed_at(self) -> float:
        return max(stat.st_mtime for stat in self._parts())

    def tail(self) -> list[dict[str, Any]]:
        return [record for record, _ in self.scan(max(0, sum(stat.st_size for stat in self._parts()) - TAIL_BYTES))]

    def cut(self, last_step: int | None = None) -> None:
        """A put is whole or absent, so no line is ever unfinished."""
        self.sync()
        self._last = None
        for number in reversed(range(len(self._parts()))) if last_step is not None else ():
            content = self._part(number).read_bytes()
            ends = (end for record, end in whole_lines(io.BytesIO(content), 0) if record["step"] <= last_step)
            if size := max(ends, default=0):
                return self._part(number).write_bytes(content[:size]) if size < len(content) else None
            self._part(number).unlink()

    def scan(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        self.sync()
        offset = 0
        for number, stat in enumerate(self._parts()):
            if offset + stat.st_size > start:
                skipped = max(0, start - offset)
                # A restart may be cutting it.
                with suppress(FileNotFoundError):
                    yield from whole_lines(io.BytesIO(self._part(number).read_bytes()[skipped:]), offset + skipped)
            offset += stat.st_size

    def _flush(self) -> None:
        is_failing = False
        while True:
            with self._lock:
                if not self._backlog:
                    self._is_flushing = False
                    return
            try:
                self.sync()
                is_failing = False
            except FolderLost as error:
                self._lost = error
                return
            except (OSError, StorageFault) as error:
                if not is_failing:
                    report_storage_trouble(f"Cannot write {self.path}: {str(error).rstrip('.')}. Will try again.")
                is_failing = True
            time.sleep(PAUSE_S)

    def _add(self, lines: bytes) -> bool:
        """Returns False where another process has come between."""
        if self._last is None:
            count = len(self._parts())
            self._last = _Part(count - 1, *self._part(count - 1).read_with_stat()) if count else _Part(0)
        part = self._last if len(self._last.content) < PART_BYTES else _Part(self._last.number + 1)
        path, content = self._part(part.number), part.content + lines
        try:
            self._last = _Part(part.number, content, path.swap(content, part.seen))
        except FileExistsError:
            self._last = None
            # Ours may have gone in with its answer lost, and that process's after it.
            return path.read_bytes().startswith(content)
        return True

    def _part(self, number: int) -> ObjectPath:
        return self.path.with_name(f"{self.path.name}.{number}") if number else self.path

    def _parts(self) -> list[ObjectStat]:
        found = self.path.parent.entries()
        paths = itertools.takewhile(found.get, map(self._part, itertools.count()))
        return [stat for path in paths if (stat := found[path])]
