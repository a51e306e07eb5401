"""Durations as people write them: 90s, 30m, 3 hours, 1h30m, 01:30:00."""

import math
import re

_UNITS = {
    86_400: ("d", "day", "days"),
    3600: ("h", "hr", "hrs", "hour", "hours"),
    60: ("min", "m", "mins", "minute", "minutes"),
    1: ("s", "sec", "secs", "second", "seconds"),
    0.001: ("ms",),
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names}
_SECONDS |= dict.fromkeys(("w", "week", "weeks"), 7 * 86_400)
_TERM = re.compile(r"\s*((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]+)(?:,\s|\s+and\s)?\s*")
# As Slurm prints them. With one colon, it could be hours and minutes, or minutes and seconds.
_CLOCK = re.compile(r"\s*(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)\s*")
_LONGEST_TEXT = 100


def parse_duration(text: str) -> float:
    """In seconds. A bare number is refused, because it could mean steps, seconds or minutes."""
    text = text.lower() if len(text) <= _LONGEST_TEXT else ""
    if clock := _CLOCK.fullmatch(text):
        text = "{}d{}h{}m{}s".format(*clock.groups("0"))
    terms = _TERM.findall(text)
    if not terms or _TERM.sub("", text) or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError("it must be a duration with its unit, such as 90s, 30m or 3h")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms)
    if not 0 < seconds < math.inf:
        raise ValueError("it must be a duration above zero")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds == 0:
        return "0 s"
    size = next((size for size in _UNITS if seconds >= 2 * size or (size == 1 and seconds >= 1)), 0.001)
    return (
        f"{seconds / size:.3g} {_UNITS[size][0]}"
        if seconds < 999 * size
        else f"{seconds / size:,.0f} {_UNITS[size][0]}"
    )
