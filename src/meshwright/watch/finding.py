"""What a watcher has to say."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from meshwright.errors import RunError
from meshwright.notices import Note

Severity = Literal["info", "warning", "error"]
_MOST_NAMED = 8


class Finding(NamedTuple):
    kind: str
    severity: Severity
    message: str
    step: int | None = None
    """The step that it concerns, if not the last one done."""

    @classmethod
    def of(cls, kind: str, note: Note) -> "Finding":
        return cls(kind, "warning" if note.is_warning else "info", note.message)


class Corruption(RunError):
    """Training on would make the model worse. Every rank raises it, in the same step, before any save."""

    def __init__(self, kind: str, message: str, step: int) -> None:
        super().__init__(kind, message, step)
        self.kind, self.message, self.step = kind, message, step

    def __str__(self) -> str:
        return self.message


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"
