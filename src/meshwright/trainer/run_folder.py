"""A run's folder: what lies where, and who may write it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.checkpoint.shelf import Shelf
from meshwright.errors import InputError
from meshwright.notices import tell
from meshwright.trainer.log_file import LogFile
from meshwright.watch.finding import Severity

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
        self.shelf = Shelf(path / "checkpoints")
        self._lock = path / ".meshwright.lock"

    def tokenizer(self, fingerprint: str) -> Path:
        return self.path / "tokenizers" / fingerprint

    def saved_steps(self) -> list[int]:
        """Newest first. It refuses a folder that is not a run's."""
        try:
            if self.settings.exists() or self.shelf.path.exists():
                return self.shelf.steps()
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        raise InputError(f"{self.path} is not a run's folder: it has no run.toml and no checkpoints. Give the run.dir.")

    def check_usable(self) -> None:
        """It must be new, empty, a run's folder, or hold a run's checkpoints and nothing else."""
        try:
            held = sorted({entry.name for entry in self.path.iterdir()} - {TRIAL_FOLDER}) if self.path.exists() else []
            is_a_run = self._lock.exists() or (self.settings.exists() and self.events.path.exists())
            is_a_branch = set(held) <= {"checkpoints", "tokenizers"} and self.shelf.steps()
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
