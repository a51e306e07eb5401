"""A TOML file, with errors that name a line. tomllib itself keeps no positions."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from meshwright.config.files import read_text
from meshwright.errors import InputError
from meshwright.storage.files import Place

Keys = Sequence[str | int]
_STATEMENT = re.compile(r"^[ \t]*(?:\[+[ \t]*[A-Za-z_]|[\w.'\" \t-]{1,255}=)", re.MULTILINE)
_MOST_FALSE_STARTS = 20
# What people type that TOML does not allow, and the cure. The first that the line matches is shown.
_CURES = {
    r"^```": "Remove the ``` lines, which belong to the page that it was copied from",
    r"^\s*(?:<<<<<<<|=======|>>>>>>>)": "Resolve the merge conflict",
    r"[\u00a0\u2000-\u200b\u202f\u3000\ufeff]": "It holds a no-break or invisible space. Type plain spaces",
    r"=[\s\[]*[\u2018\u201c\u201e]": 'Use straight quotes, "like these"',
    r"^\s*(?://|;)": "A comment begins with #",
    r"^\s*\w+:": "This looks like YAML. Write [section] on a line, and key = value below it",
    r'=\s*"[^"]*\\': "Put a value that holds a backslash in single quotes",
    r"=\s*(?:True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    r"=\s*(?:(?:None|null)\b|$)": "To leave a key unset, remove its line",
    r"=\s*\d+,\d": "A number has no comma: write 10000 or 0.5",
    r"=\s*(?:\.\d|\d+\.(?!\d))": "A decimal point needs a digit on each side, as in 0.5",
    r"=\s*(?![\s\"'\[{]|(?:true|false|[+-]?[\d_.]+(?:[eE][+-]?\d+)?)\s*(?:#|$))": (
        'Text, and a number with its unit, go in quotes, as in "3h"'
    ),
}


@dataclass(frozen=True)
class TomlFile:
    name: str
    text: str
    tables: dict[str, Any]

    @classmethod
    def read(cls, path: Place) -> Self:
        return cls.parse(read_text(path), str(path))

    @classmethod
    def parse(cls, text: str, name: str) -> Self:
        try:
            return cls(name, text, tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid TOML: {error}.{_about_the_line(text, str(error))}") from error

    def place(self, keys: Keys) -> str:
        """The file and the line that sets `keys` or, where none does, the line of the table that lacks them."""
        while keys and not _holds(self.tables, keys):
            keys = keys[:-1]
        if not keys:
            return self.name
        starts = [0, *(match.start() for match in _STATEMENT.finditer(self.text)), len(self.text)]

        def is_set_before(index: int) -> bool:
            # A line inside a long list or string can look like a statement. The text before it does not parse.
            for end in reversed(starts[max(0, index - _MOST_FALSE_STARTS) : index + 1]):
                with suppress(ValueError):
                    return _holds(tomllib.loads(self.text[:end]), keys)
            return False

        start = starts[bisect_left(range(len(starts)), True, key=is_set_before) - 1]
        line = self.text.count("\n", 0, start) + 1
        return f"{self.name}, line {line}"


def read_toml(path: Place) -> dict[str, Any]:
    return TomlFile.read(path).tables


def _holds(value: Any, keys: Keys) -> bool:
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return False
    return True


def _about_the_line(text: str, error: str) -> str:
    lines = text.split("\n")
    place = re.search(r"at line (\d+)", error)
    if not place and "end of document" not in error:
        return ""
    line = (lines[int(place[1]) - 1] if place else lines[-1])[:120]
    cure = next((f" {cure}." for pattern, cure in _CURES.items() if re.search(pattern, line)), "")
    # Escaped, because the usual culprits look right.
    return f" The line reads {line!a}.{cure}" if line else ""
