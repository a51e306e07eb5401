"""Finding a checkpoint among the copies that the nodes still have."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

from meshwright.checkpoint.memory.slots import Receipt


class Copy(NamedTuple):
    holder: int
    """A rank of the node that has it."""
    receipt: Receipt

    @property
    def name(self) -> str:
        return f"{self.receipt.slot} at rank {self.holder}"


def newest_whole(copies: Iterable[Copy]) -> list[list[Copy]]:
    """By shard, the copies of the newest step of which one attempt has left every shard. Empty if there is none."""
    saves: dict[tuple[int, str, int], dict[int, list[Copy]]] = defaultdict(lambda: defaultdict(list))
    for copy in copies:
        saves[copy.receipt.step, copy.receipt.attempt, copy.receipt.shards][copy.receipt.shard].append(copy)
    whole = [save for save, shards in saves.items() if len(shards) == save[2]]
    return [found for _, found in sorted(saves[max(whole)].items())] if whole else []


@dataclass(frozen=True, eq=False)
class MemoryShard:
    """A copy as the checkpoint's reader takes it."""

    copy: Copy
    host: str
    read: Callable[[int, str, range], bytes] = field(repr=False)
    """From a holder, a slot and a span of it."""

    def __str__(self) -> str:
        return f"Shard {self.copy.receipt.shard} of step {self.copy.receipt.step} in the memory of {self.host}"

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.copy.receipt.file.size)

    def read_ranges(self, spans: Sequence[range]) -> list[bytes]:
        return [self.read(self.copy.holder, self.copy.receipt.slot, span) for span in spans]
