"""What a sink must do, what it remembers between attempts, and which sinks the settings ask for.

A sink has the name of its setting, its library, its extra and its folder.
"""

import re
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Protocol

from pydantic import BaseModel, Field, ValidationError

from meshwright.config.settings import RunSettings
from meshwright.errors import InputError
from meshwright.storage.cache import cache_key, cache_root
from meshwright.storage.files import Place


class Sink(Protocol):
    last_step: int
    """When it was opened: the last step that it needs no more."""
    whereabouts: str
    keeps_steps: bool
    """Else what it has been given is not stored, or not yet, and is due again in the next attempt."""

    def write(self, step: int, figures: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self, attempt_failed: bool) -> None: ...


class Bookmark(BaseModel):
    version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    step: int = 0
    """The last that was handed to the library."""

    @classmethod
    def read(cls, path: Place) -> "Bookmark":
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError:
            raise InputError(f"{path} cannot be read. Remove it, and the curves are sent anew.") from None


def workspace(run_dir: Place) -> Path:
    """Where the sinks' libraries write, which need a disk."""
    if isinstance(run_dir, Path):
        return run_dir
    (folder := cache_root(None) / f"dashboards-{cache_key([], str(run_dir))}").mkdir(parents=True, exist_ok=True)
    return folder


_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "none", "null", "0", "1")
_WANDB_PROJECT = re.compile(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}")


def sinks_asked_for(settings: RunSettings) -> list[str]:
    return [name for name in ("tensorboard", "wandb") if getattr(settings, name)]


def check_sinks(settings: RunSettings) -> None:
    project = settings.wandb
    if project and (project.lower() in _SWITCH_WORDS or not _WANDB_PROJECT.fullmatch(project)):
        raise InputError(
            f"run.wandb={project} does not name a project. Give PROJECT or ENTITY/PROJECT, of at most 128 characters "
            "and without \\ # ? % or :. To log nothing, leave it out."
        )
    for name in sinks_asked_for(settings):
        # Without an origin it is a mere folder of that name, such as a run's own.
        if (found := find_spec(name)) is None or found.origin is None:
            raise InputError(
                f"run.{name} needs the {name} package. Install it with `pip install {name}`, or leave the setting out."
            )
