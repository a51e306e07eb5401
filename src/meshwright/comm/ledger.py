"""The record of every exchange between ranks."""

from collections import Counter
from typing import Literal, NamedTuple

Operation = Literal["all_reduce", "reduce_scatter", "all_gather", "reduce", "send"]


class Traffic(NamedTuple):
    group: str
    operation: Operation
    purpose: str

    def __str__(self) -> str:
        return f"{self.operation} of {self.purpose} over {self.group}"


class Ledger:
    """Calls and bytes by kind. A collective counts the bytes of its whole tensor; a transfer counts at its sender."""

    def __init__(self) -> None:
        self.calls: Counter[Traffic] = Counter()
        self.bytes: Counter[Traffic] = Counter()

    def record(self, traffic: Traffic, size_bytes: int) -> None:
        self.calls[traffic] += 1
        self.bytes[traffic] += size_bytes

    def clear(self) -> None:
        self.calls.clear()
        self.bytes.clear()
