"""A run's folder, and the two logs in it."""

import json
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from meshwright.errors import InputError
from meshwright.spec.settings import RunConfig

Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "run.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def check_free(self) -> None:
        try:
            held = sorted(entry.name for entry in self.path.iterdir()) if self.path.exists() else []
        except OSError as error:
            raise InputError(f"run.dir={self.path} cannot be used: {error.strerror}. Choose another.") from error
        if held:
            raise InputError(f"run.dir={self.path} already holds {held[0]}. Choose a new or empty folder.")

    def create(self, config: RunConfig) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.settings.open("x", encoding="utf-8") as file:
                file.write(config.to_toml())
        except OSError as error:
            raise InputError(f"run.dir={self.path} cannot be written: {error.strerror}. Choose another.") from error

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        _append(self.metrics, metrics)

    def last_metrics(self) -> dict[str, Any]:
        return dict(json.loads(self.metrics.read_bytes().splitlines()[-1]))

    def log_event(self, kind: str, severity: Severity, message: str, *, show: bool = True) -> None:
        _append(self.events, {"time": time.time(), "kind": kind, "severity": severity, "message": message})
        if show:
            print(message if severity == "info" else f"{severity}: {message}", file=sys.stderr, flush=True)


def _append(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, allow_nan=False) + "\n")
