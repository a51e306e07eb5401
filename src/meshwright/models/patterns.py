"""Users' patterns of the names of parameters and modules."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from meshwright.errors import InputError

_MOST_SHOWN = 12
_RANGE = re.compile(r"\[([0-9]{1,4})-([0-9]{1,4})\]")


def matches(pattern: str, name: str) -> bool:
    """A glob of the whole name, or of any run of its dotted parts."""
    return any(fnmatchcase(f".{name}.", f"*.{each}.*") for each in _spelled_out(pattern))


@lru_cache(maxsize=256)
def _spelled_out(pattern: str) -> list[str]:
    """To a glob, [20-29] is one of the characters 2, 0, 1 and 9. Whoever writes it means the numbers."""
    if not (found := _RANGE.search(pattern)):
        return [pattern]
    numbers, rests = range(int(found[1]), int(found[2]) + 1), _spelled_out(pattern[found.end() :])
    return [f"{pattern[: found.start()]}{number}{rest}" for number in numbers for rest in rests]


def matched(setting: str, patterns: Sequence[str], names: Collection[str]) -> list[str]:
    """The names that any pattern matches. A pattern that matches none is refused."""
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            words = {word for name in names for word in name.split(".")}
            near = difflib.get_close_matches(pattern.strip("*.").rpartition(".")[2], sorted(words), 1, 0.75)
            advice = f"Did you mean {near[0]}? " if near and near[0] not in pattern.strip("*").split(".") else ""
            raise InputError(
                f"{setting} has {pattern}, which matches nothing in this model. {advice}"
                f"Its names are like {next(iter(names), 'none')}, and have {leaves(names)}."
            )
    return [name for name in names if any(matches(pattern, name) for pattern in patterns)]


def leaves(names: Iterable[str]) -> str:
    """Their different last parts, for a message."""
    own = list(dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names))
    return ", ".join(own[:_MOST_SHOWN]) + " and more" * (len(own) > _MOST_SHOWN)
