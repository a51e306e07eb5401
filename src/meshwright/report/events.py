"""Which events the page lists, when there are more than anyone would read."""

from collections.abc import Iterable
from dataclasses import dataclass

from meshwright.report.records import Event

_SEVERITIES = ("error", "warning", "info")
_MOST_KINDS, _FIRST, _LAST = 40, 3, 7


@dataclass(frozen=True)
class Kind:
    """Events of one kind and severity."""

    count: int
    shown: list[Event]
    """The first and the last few, oldest first."""

    @property
    def latest(self) -> Event:
        return self.shown[-1]


def by_kind(events: Iterable[Event]) -> list[Kind]:
    """Gravest first. Each kind has its own allowance, so that a flood of one hides no other."""
    grouped: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        grouped.setdefault((event.severity, event.kind), []).append(event)
    kinds = [Kind(len(alike), alike[:_FIRST] + alike[_FIRST:][-_LAST:]) for alike in grouped.values()]
    return sorted(kinds, key=lambda kind: _SEVERITIES.index(kind.latest.severity))[:_MOST_KINDS]


def listed(kinds: Iterable[Kind]) -> list[Event]:
    shown = (event for kind in kinds for event in kind.shown)
    return sorted(shown, key=lambda event: (_SEVERITIES.index(event.severity), event.time))
