"""Nested tables of settings: from a TOML file, and from dotted `key=value` words."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.errors import InputError
from meshwright.spec.files import read_text

_DEEPEST_KEY = 8


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Escaped, because the usual culprits look right: a no-break space, or curly quotes.
        place = re.search(r"at line (\d+)", str(error))
        line = " The line reads " + ascii(text.split("\n")[int(place[1]) - 1][:120]) + "." if place else ""
        raise InputError(f"{path} is not valid TOML: {error}.{line}") from error


def apply_override(tables: dict[str, Any], override: str) -> None:
    """The value stays text, for the setting's own type to read: `run.dir=1e5` names a folder."""
    key, equals, value = (part.strip() for part in override.partition("="))
    *parents, name = parts = key.split(".")
    if not equals or not all(parts) or len(parts) > _DEEPEST_KEY:
        raise InputError(f"{override!r} is not a setting. Write key=value, such as layout.tp=2.")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise InputError(f"{key} cannot be set, because {parent} has a value and so is not a section.")
    quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "'\""
    tables[name] = value[1:-1] if quoted else value


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of nested tables under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        nested = isinstance(value, Mapping) and prefix.count(".") < _DEEPEST_KEY
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
