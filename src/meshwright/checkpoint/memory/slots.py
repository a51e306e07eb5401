"""A slot: one shard in a node's memory, in the checkpoint's own format, and the receipt that says it is complete.

Each shard has two, its sides, which take turns. So the last whole step is never written over.
"""

import json
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from meshwright.checkpoint.manifest import FileRecord, FrozenRecord, RunState, is_sealed, seal
from meshwright.checkpoint.memory.keeper import Keeper

_RECEIPT = ".receipt"


class Head(BaseModel, frozen=True):
    """What a manifest has beyond its files. It travels with shard 0."""

    state: RunState
    design: str
    """A digest of the rest, which is not worth sending with every step."""
    frozen: FrozenRecord | None
    lines: list[dict[str, Any]]
    """The last of the metrics: one that is stored, and any that were still on their way."""


class Receipt(BaseModel, frozen=True):
    version: Literal[1] = 1
    step: int
    attempt: str
    """Two attempts' shards of one step may differ in their last bits, and must not be mixed."""
    shard: int
    shards: int
    side: int
    file: FileRecord
    head: Head | None = None

    @property
    def slot(self) -> str:
        return slot_name(self.shard, self.side)


def slot_name(shard: int, side: int) -> str:
    return f"shard-{shard}-{'ab'[side]}"


class Inventory(NamedTuple):
    receipts: list[Receipt]
    damaged: list[str]
    """The slots whose receipts do not match their checksums."""


class Slots:
    """Those of this node."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper = keeper
        self._mapped: dict[str, mmap.mmap] = {}

    def pages(self, name: str, size: int) -> mmap.mmap:
        """Of a slot that is about to be written over. They are mapped once, and reused."""
        self._write_receipt(name, b"")
        if name not in self._mapped:
            with self.keeper.opened(name) as descriptor:
                os.ftruncate(descriptor, size)
                # Or else a lack of memory would be a SIGBUS that names nothing.
                os.posix_fallocate(descriptor, 0, size)
                self._mapped[name] = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._mapped[name]

    def commit(self, receipt: Receipt) -> None:
        self._write_receipt(receipt.slot, seal(receipt.model_dump(mode="json")))

    def read(self, name: str, span: range) -> bytes:
        with self.keeper.opened(name) as descriptor:
            return os.pread(descriptor, len(span), span.start)

    def inventory(self) -> Inventory:
        found = Inventory([], [])
        for name, size in self.keeper.sizes().items():
            if name.endswith(_RECEIPT) and size:
                if is_sealed(raw := self.read(name, range(size))):
                    found.receipts.append(Receipt.model_validate(json.loads(raw)))
                else:
                    found.damaged.append(name.removesuffix(_RECEIPT))
        return found

    def keep_only(self, names: set[str]) -> None:
        self.keeper.drop([name for name in self.keeper.sizes() if name.removesuffix(_RECEIPT) not in names])

    def _write_receipt(self, name: str, content: bytes) -> None:
        with self.keeper.opened(name + _RECEIPT) as descriptor:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, content, 0)


def available_bytes() -> int:
    """What this process can still take of the host's memory, within the limits of its control groups."""
    rooms = [1024 * _figures(Path("/proc/meminfo"))["MemAvailable:"]]
    for group, limit, used, cached in _control_groups():
        with suppress(OSError, ValueError, KeyError):
            held = int((group / used).read_text()) - _figures(group / "memory.stat")[cached]
            rooms.append(int((group / limit).read_text()) - held)
    return min(rooms)


def _figures(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _control_groups() -> Iterator[tuple[Path, str, str, str]]:
    """This process's and those above, each with the names of its limit, its use, and the cache that it can drop."""
    for _, controllers, name in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
        for group in (Path(name[1:]), *Path(name[1:]).parents):
            if not controllers:
                yield "/sys/fs/cgroup" / group, "memory.max", "memory.current", "inactive_file"
            elif controllers == "memory":
                version_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
                yield "/sys/fs/cgroup/memory" / group, *version_1
