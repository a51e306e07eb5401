"""What a sink must do, and what it remembers between attempts."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol

from pydantic import BaseModel, Field, ValidationError

from meshwright.errors import InputError


class Sink(Protocol):
    last_step: int
    """When it was opened: the last step that it needs no more."""
    whereabouts: str
    keeps_steps: bool
    """Else what it is given goes nowhere, and is due again in the next attempt."""

    def write(self, step: int, figures: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self, attempt_failed: bool) -> None: ...


class Bookmark(BaseModel):
    version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    step: int = 0
    """The last that was handed to the library."""

    @classmethod
    def read(cls, path: Path) -> "Bookmark":
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError:
            raise InputError(f"{path} cannot be read. Remove it, and the curves are sent anew.") from None
