"""A run's folder: what lies where, and the right to write it."""

import errno
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from meshwright.checkpoint.directory import checkpoint_dir
from meshwright.config.toml_file import read_toml
from meshwright.errors import InputError, MeshwrightError
from meshwright.notices import tell
from meshwright.retries import retried
from meshwright.runlog import lock
from meshwright.runlog.events import Event, latest, read_events
from meshwright.runlog.log_file import Log, LogFile
from meshwright.runlog.object_log import ObjectLog
from meshwright.storage.files import Place, files_under, is_filled
from meshwright.watch.finding import Severity

ADAPTER = "adapter"
"""Where LoRA's adapter lies, in a run's folder and in an export."""
TRIAL_FOLDER = ".meshwright-check"
"""Where `check` works. It is no part of a run."""


def _log(path: Place, guard: Callable[[], None] = lambda: None) -> Log:
    return LogFile(path, guard) if isinstance(path, Path) else ObjectLog(path, guard)


class RunFolder:
    def __init__(self, path: Place, token: str | None = None) -> None:
        """`token` is that of the job's claim, which may be another process's."""
        self.path, self.token = path, token
        self.step = 0
        """The steps that are done, for events that name no step of their own."""
        self.settings = path / "run.toml"
        self.model = path / "model"
        self.adapter = path / ADAPTER
        self.metrics = _log(path / "metrics.jsonl", self._check_token)
        self.inherited = _log(path / "parent-metrics.jsonl")
        """Of a branch: its parent's last lines before it began."""
        self.events = _log(path / "events.jsonl", lambda: self._check_token(or_released=True))
        self.checkpoints = checkpoint_dir(path / "checkpoints")
        self.lock = (lock.RunLock if isinstance(path, Path) else lock.RunLease)(path / lock.NAME)

    def tokenizer(self, fingerprint: str) -> Place:
        return self.path / "tokenizers" / fingerprint

    def tokenizer_source(self, fingerprint: str | None, name: str) -> str:
        """What to load: the run's copy of the tokenizer of that name, if it has one."""
        has_copy = fingerprint not in (None, "bytes") and is_filled(self.tokenizer(fingerprint or ""))
        return str(self.tokenizer(fingerprint or "")) if has_copy else name

    def tokenizer_files(self) -> set[Path]:
        """The names that any of the run's tokenizers has put into an export."""
        return {name for folder in (self.path / "tokenizers").glob("[!.]*") for name in files_under(folder)}

    def has_model(self) -> bool:
        """A replacement that was cut short leaves its staging folder."""
        return any(self.model.glob("model*.safetensors")) and is_filled(self.model)

    def carried(self, fingerprint: str) -> Place:
        return self.path / "carried" / fingerprint

    @retried
    def saved_steps(self) -> list[int]:
        """Newest first. It refuses a folder that is not a run's."""
        try:
            if self.settings.exists() or self.checkpoints.path.exists():
                return self.checkpoints.steps()
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        raise InputError(f"{self.path} is not a run's folder: it has no run.toml and no checkpoints. Give the run.dir.")

    def steps_to_try(self, step: int | None) -> list[int]:
        """That step or, without one, all, newest first. It refuses a run that has no such checkpoint."""
        steps = self.saved_steps()
        if not steps or step not in (None, *steps):
            wanted = "" if step is None else f" of step {step}"
            raise InputError(f"{self.path} has no checkpoint{wanted}. It has: {', '.join(map(str, steps)) or 'none'}.")
        return steps if step is None else [step]

    @retried
    def stored_settings(self) -> dict[str, Any]:
        """Those of the last attempt. The user may have edited run.toml since, but an earlier release has no other."""
        if (start := latest(self.read_events(), "start")) and "settings" in start.details:
            return dict(start.details["settings"])
        return read_toml(self.settings) if self.settings.exists() else {}

    @retried
    def check_usable(self) -> bool:
        """It must be new, empty, a run's folder, or hold a run's checkpoints alone. Returns whether it holds any."""
        try:
            if self.path.is_file():
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            held = sorted({entry.name for entry in self.path.iterdir()} - {TRIAL_FOLDER}) if self.path.exists() else []
            is_a_run = self.lock.path.exists() or (self.settings.exists() and self.events.path.exists())
            is_a_branch = set(held) <= {"checkpoints", "tokenizers", "carried"} and self.checkpoints.steps()
        except OSError as error:
            raise InputError(f"run.dir={self.path} cannot be used: {error.strerror}. Choose another.") from error
        if held and not is_a_run and not is_a_branch:
            raise InputError(
                f"run.dir={self.path} holds {held[0]} and is not a run's folder. Choose a new or empty one."
            )
        return bool(held)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out."""
        self.check_usable()
        with ExitStack() as stack:
            self.token = self._claim(stack)
            yield

    @retried
    def _claim(self, stack: ExitStack) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(self.lock.held())
        except OSError as error:
            raise InputError(f"run.dir={self.path} cannot be written: {error.strerror}. Choose another.") from error

    @retried
    def check_owner(self, or_released: bool = False) -> None:
        """Raises FolderLost. A rank may still log why the job ended when its leader has let go of the folder."""
        self._check_token(or_released)

    def _check_token(self, or_released: bool = False) -> None:
        """The logs retry in their own way."""
        if self.token:
            self.lock.check(self.token, or_released)

    @retried
    def read_events(self) -> list[Event]:
        return list(read_events(self.events.records()))

    def flush(self) -> None:
        """Before this process ends: the lines that are still on their way to an object store."""
        for log in (self.metrics, self.events):
            with suppress(OSError, MeshwrightError):
                if log.unwritten:
                    log.sync()

    def lineage(self) -> Iterator[dict[str, Any]]:
        """The metrics, after those that it has of its ancestors."""
        return itertools.chain(self.inherited.records(), self.metrics.records())

    @retried
    def last_step(self) -> int:
        """Of the metrics."""
        return next((line["step"] for line in reversed(self.metrics.tail())), 0)

    def log_event(
        self,
        kind: str,
        severity: Severity,
        message: str,
        step: int | None = None,
        *,
        show: bool = True,
        **details: object,
    ) -> None:
        self.events.append(
            Event(time.time(), kind, severity, message, self.step if step is None else step, details).as_line()
        )
        if show:
            tell(message if severity == "info" else f"{severity}: {message}")
