"""Quantities with units, as people write them: 80 GiB, 400 Gb/s, 989 TFLOP/s, 5 us."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

_QUANTITY = re.compile(r"([+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*(.*)", re.DOTALL)
_DATA = re.compile(r"([kmgtp]i?)?(b|bits?|bytes?)", re.IGNORECASE)
_LONGEST_TEXT = 100
_PREFIXES = {"": 1} | {
    letter + binary: base**power
    for power, letter in enumerate("kmgtp", 1)
    for binary, base in (("", 1000), ("i", 1024))
}
_SECONDS = {
    name: Decimal(10) ** -power
    for short, long, power in (("", "", 0), ("m", "milli", 3), ("u", "micro", 6), ("n", "nano", 9))
    for name in (f"{short}s", f"{short}sec", f"{long}second", f"{long}seconds")
}


@dataclass(frozen=True)
class Kind:
    """A kind of quantity. Its arithmetic is decimal, so that what is written reads back as the same float."""

    scale_of: Callable[[str], Decimal | None]
    """What a unit is worth, or None for one of another kind."""
    written_in: tuple[str, ...]
    """Largest first."""
    example: str
    least: float
    most: float
    """Beyond these, a value is a slip and not hardware."""

    def parse(self, value: object) -> float:
        """In bytes, FLOPs and seconds. The ValueError says what would work."""
        text = unicodedata.normalize("NFKC", str(value)).strip()
        match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST_TEXT else None
        if match and re.match(r",\d", match[2]):
            raise ValueError("a comma could mark thousands or decimals. Write 1500 or 1.5")
        scale = self.scale_of("".join(match[2].split())) if match else None
        if match is None or scale is None:
            raise ValueError(f"it must be a number with its unit, in quotes, such as {self.example}")
        number = float(Decimal(match[1]) * scale)
        if not self.least <= number <= self.most:
            raise ValueError(f"it must be between {self.format(self.least)} and {self.format(self.most)}")
        return number

    def format(self, value: float) -> str:
        """Exactly `value`, in the largest unit that leaves no long fraction."""
        amounts = [(Decimal(repr(value)) / (self.scale_of(unit) or 1), unit) for unit in self.written_in]
        amount, unit = next(
            ((amount, unit) for amount, unit in amounts if amount >= 1 and len(amount.as_tuple().digits) <= 17),
            amounts[-1],
        )
        return f"{amount.normalize():f} {unit}"


def _data(unit: str) -> Decimal | None:
    match = _DATA.fullmatch(unit)
    if not match or (prefix := match[1] or "").lower() not in _PREFIXES:
        return None
    if match[2] == "b" and prefix.islower() and prefix != "k":
        raise ValueError(
            f"{unit} could mean bits or bytes. Write {prefix.title()}b for bits, {prefix.title()}B for bytes"
        )
    bits = match[2] == "b" or match[2].lower().startswith("bit")
    return Decimal(_PREFIXES[prefix.lower()]) / (8 if bits else 1)


def _memory(unit: str) -> Decimal | None:
    if unit.endswith("b") and _DATA.fullmatch(unit):
        raise ValueError("a small b means bits. Write GiB or GB")
    return _data(unit)


def _bandwidth(unit: str) -> Decimal | None:
    if unit.endswith("BPS"):
        raise ValueError(f"{unit} could mean bits or bytes. Write Gb/s for bits, GB/s for bytes")
    match = re.fullmatch(r"(.+?)(?:/s|/sec|/second|ps)", unit, re.IGNORECASE)
    return _data(match[1]) if match else None


def _flops(unit: str) -> Decimal | None:
    match = re.fullmatch(r"([kmgtp]?)flop(?:s|s?/s|s?/sec)", unit.lower())
    return Decimal(_PREFIXES[match[1]]) if match else None


def _time(unit: str) -> Decimal | None:
    return _SECONDS.get(unit.lower().replace("\N{GREEK SMALL LETTER MU}", "u"))


MEMORY = Kind(_memory, ("TiB", "GiB", "GB", "MiB", "MB", "B"), '"80 GiB"', 2**20, 2**46)
BANDWIDTH = Kind(_bandwidth, ("TB/s", "GB/s", "MB/s", "kB/s"), '"50 GB/s" or "400 Gb/s"', 1e3, 1e15)
FLOPS = Kind(_flops, ("TFLOP/s", "GFLOP/s", "MFLOP/s"), '"989 TFLOP/s"', 1e6, 1e18)
TIME = Kind(_time, ("s", "ms", "us", "ns"), '"5 us"', 1e-9, 10)


def rounded(value: float) -> float:
    """To three digits, which is all that a measurement or a rule of thumb is good for."""
    return float(f"{value:.3g}")
