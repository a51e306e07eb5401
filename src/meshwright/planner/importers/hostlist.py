"""Slurm's hostlist expressions: n[001-016,020],rack[0-1]-gpu[0-3]."""

import math
import re
from itertools import product

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_ITEM = re.compile(r"(?:[^,\[]|\[[^\[\]]*\]|\[)++")
_LITERAL = re.compile(r"[\w.:+-]*")
_LONGEST_NAME = 255


def expand_hostlist(expression: str, most: int) -> list[str]:
    """The names in order. They are counted before they are made, and more than `most` is a ValueError."""
    names: list[str] = []
    for item in _ITEM.finditer(expression):
        pieces = _BRACKETS.split(item[0])
        literals, brackets = pieces[::2], [_ranges(piece) for piece in pieces[1::2]]
        length = sum(map(len, literals)) + sum(max(width for _, width in ranges) for ranges in brackets)
        if length > _LONGEST_NAME or not all(map(_LITERAL.fullmatch, literals)):
            raise ValueError(f"{item[0][:60]!r} is not a name or a range of names, such as n[01-16,20]")
        if len(names) + math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > most:
            raise ValueError(f"{item[0][:60]!r} makes too many names. Check its ranges")
        choices = [[f"{n:0{width}}" for numbers, width in ranges for n in numbers] for ranges in brackets]
        pattern = "{}".join(literals)
        names += [pattern.format(*choice) for choice in product(*choices)]
    return names


def _ranges(inside: str) -> list[tuple[range, int]]:
    """The numbers of each range, and the width that they are padded to."""
    ranges = []
    for part in inside.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"{part[:60]!r} is not a number or a rising range, such as 01-16")
        ranges.append((numbers, len(match[1])))
    return ranges
