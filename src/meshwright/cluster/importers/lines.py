"""The lines of a file that may have been copied from a terminal."""

import re
from collections.abc import Iterator

from meshwright.errors import InputError

_MOST_LINES, _LONGEST_LINE = 500_000, 1_000_000
# Copying often drops the escape character of nvidia-smi's underlining, and leaves the rest.
_STYLING = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|(?:\^\[|\ufffd)?\[[04]m|[\ufeff\u200b]")


def numbered_lines(text: str, origin: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, without its colours, after its place for a message."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n", _MOST_LINES)
    if len(lines) > _MOST_LINES:
        raise InputError(f"{origin} has more than {_MOST_LINES:,} lines, too many for a file of its kind.")
    for number, line in enumerate(lines, 1):
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{origin}, line {number}: over {_LONGEST_LINE:,} characters, too long for its kind.")
        if plain := _STYLING.sub("", line).strip():
            yield f"{origin}, line {number}", plain
