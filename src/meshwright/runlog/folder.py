"""A run's folder: what lies where, who may write it, and its logs, which outlast kills and full disks."""

import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meshwright.checkpoint.directory import CheckpointDir
from meshwright.errors import InputError
from meshwright.notices import tell
from meshwright.watch.finding import Severity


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
        return (record for record, _ in self.scan())

    def cut(self, last_step: int | None = None) -> None:
        """Drop a line that a kill left unfinished and, given `last_step`, the lines of later steps."""
        ends = (end for record, end in self.scan() if last_step is None or record["step"] <= last_step)
        size = max(ends, default=0)
        if self.path.exists():
            os.truncate(self.path, size)

    def scan(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line from that offset on, with the offset of its end."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            end = file.seek(start)
            for line in file:
                end += len(line)
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if line.endswith(b"\n") and isinstance(record, dict):
                    yield record, end

    def _drain(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._backlog:
                del self._backlog[: file.write(self._backlog)]


_LOCK_WAIT_S = 2.0
TRIAL_FOLDER = ".meshwright-check"
"""Where `check` works. It is no part of a run."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "run.toml"
        self.model = path / "model"
        self.metrics = LogFile(path / "metrics.jsonl")
        self.events = LogFile(path / "events.jsonl")
        self.checkpoints = CheckpointDir(path / "checkpoints")
        self._lock = path / ".meshwright.lock"

    def tokenizer(self, fingerprint: str) -> Path:
        return self.path / "tokenizers" / fingerprint

    def carried(self, fingerprint: str) -> Path:
        return self.path / "carried" / fingerprint

    def saved_steps(self) -> list[int]:
        """Newest first. It refuses a folder that is not a run's."""
        try:
            if self.settings.exists() or self.checkpoints.path.exists():
                return self.checkpoints.steps()
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        raise InputError(f"{self.path} is not a run's folder: it has no run.toml and no checkpoints. Give the run.dir.")

    def check_usable(self) -> None:
        """It must be new, empty, a run's folder, or hold a run's checkpoints and nothing else."""
        try:
            held = sorted({entry.name for entry in self.path.iterdir()} - {TRIAL_FOLDER}) if self.path.exists() else []
            is_a_run = self._lock.exists() or (self.settings.exists() and self.events.path.exists())
            is_a_branch = set(held) <= {"checkpoints", "tokenizers", "carried"} and self.checkpoints.steps()
        except OSError as error:
            raise InputError(f"run.dir={self.path} cannot be used: {error.strerror}. Choose another.") from error
        if held and not is_a_run and not is_a_branch:
            raise InputError(
                f"run.dir={self.path} holds {held[0]} and is not a run's folder. Choose a new or empty one."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out. The kernel drops the lock with its process, so none is ever left stale."""
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"run.dir={self.path} cannot be written: {error.strerror}. Choose another.") from error
        try:
            self._take_lock(descriptor)
            yield
        finally:
            os.close(descriptor)

    def _take_lock(self, descriptor: int) -> None:
        # A job that was killed a moment ago may not be quite gone.
        deadline = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"run.dir={self.path} is in use by another job. Stop it, or choose another."
                    ) from None
                time.sleep(0.05)
            except OSError as error:
                raise InputError(
                    f"run.dir={self.path} cannot be locked: {error.strerror}. Use a file system with flock."
                ) from error

    def log_event(self, kind: str, severity: Severity, message: str, *, show: bool = True, **details: object) -> None:
        self.events.append({"time": time.time(), "kind": kind, "severity": severity, "message": message, **details})
        if show:
            tell(message if severity == "info" else f"{severity}: {message}")
