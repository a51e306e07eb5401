"""One table of a cluster file: its values by kind, with errors that name the file, the line and the key."""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.config.toml_file import Keys
from meshwright.config.units import Kind
from meshwright.errors import InputError

MOST_DEVICES = 2_000_000
_LONGEST_NAME = 255
_NAME = re.compile(rf"[^\x00-\x1f\x7f\ud800-\udfff]{{1,{_LONGEST_NAME}}}")


@dataclass(frozen=True)
class Table:
    values: Mapping[str, Any]
    locate: Callable[[Keys], str]
    keys: Keys = ()
    title: str = ""

    def place(self, key: str) -> str:
        """The start of a message about `key`."""
        return f"{self.locate([*self.keys, key])}: {self.title}"

    def error(self, key: str, reason: str) -> InputError:
        try:
            found = f" = {reprlib.repr(self.values[key])}" if key in self.values else " is missing"
        except ValueError:  # Python will not print a number of thousands of digits.
            found = " is far too large"
        return InputError(f"{self.place(key)}{key}{found}: {reason}.")

    def allow(self, *keys: str) -> None:
        for key in self.values:
            if key not in keys:
                raise InputError(f"{self.place(key)}{key[:_LONGEST_NAME]} is not a key here. {suggest(key, keys)}")

    def name(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not is_name(value):
            raise self.error(key, "it must be a short line of text, in quotes")
        return str(value)

    def names(self, key: str) -> tuple[str, ...]:
        value = self.values.get(key)
        if not isinstance(value, list) or not value or not all(is_name(item) and " " not in item for item in value):
            raise self.error(key, 'it must be a list of names without spaces, such as ["a", "b"]')
        return tuple(value)

    def count(self, key: str) -> int | None:
        value = unquoted(self.values.get(key))
        if value is not None and (type(value) not in (int, float) or not 1 <= value <= MOST_DEVICES or value % 1):
            raise self.error(key, f"it must be a whole number of devices from 1 to {MOST_DEVICES:,}")
        return None if value is None else int(value)

    def quantity(self, key: str, kind: Kind) -> float:
        try:
            return kind.parse(self.values.get(key))
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def tables(self, key: str) -> list["Table"]:
        value = self.values.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise self.error(key, f"each one must be a table that begins with [[{key}]], in double brackets")
        return [Table(item, self.locate, (key, n), f"[[{key}]] number {n + 1}, ") for n, item in enumerate(value)]


def unquoted(value: Any) -> Any:
    """The figures around a count need quotes, so people quote it too."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value) else value


def is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and bool(_NAME.fullmatch(value))


def suggest(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word[:_LONGEST_NAME].lower(), known, n=1)
    return (f"Did you mean {nearest[0]}? " if nearest else "") + f"The choices are {', '.join(known)}."
