"""A token stream: shards that are read in place, and the stamps that show a change in one."""

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.errors import DataChanged, InputError
from meshwright.retries import retried
from meshwright.storage.files import Place, read_ranges
from meshwright.storage.objects import ObjectStat

Tokens = NDArray[np.integer[Any]]
READERS = 32
"""On a network file system the time goes into round trips, which so many threads overlap."""


class Stamp(NamedTuple):
    """What any edit or replacement of a file changes, even one that puts the time of modification back."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, status: os.stat_result | ObjectStat) -> "Stamp":
        if isinstance(status, ObjectStat):
            # An object that is put again with the same content has not changed.
            return cls(status.st_size, xxhash.xxh3_64_intdigest(status.identity.encode()), 0, 0, ())
        attributes = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, attributes)

    @retried
    def check(self, path: Place) -> None:
        try:
            now = Stamp.of(path.stat())
            # chmod, chown and a backup's hard link also move the time of change.
            is_explained = now.inode == self.inode and now.attributes != self.attributes
            if now[:2] != self[:2] or (now.changed_ns != self.changed_ns and not is_explained):
                raise DataChanged(f"{path} changed while in use.")
        except FileNotFoundError:
            raise DataChanged(f"{path} was removed while in use.") from None


@dataclass(frozen=True)
class Shard:
    path: Place
    tokens: int
    dtype: str
    offset: int  # Of the first token, in bytes. The last token ends the file.
    stamp: Stamp
    index: Place | None = None  # The .idx of a Megatron pair.
    is_bare: bool = False  # Nothing but data.token_dtype says its type.

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.path, Path)

    @retried
    def read(self, spans: Sequence[range]) -> list[Tokens]:
        """Not through a memory map, where a storage error or a truncation would be a SIGBUS that names nothing."""
        size = np.dtype(self.dtype).itemsize
        try:
            parts = read_ranges(
                self.path, [range(self.offset + size * s.start, self.offset + size * s.stop) for s in spans]
            )
        except OSError as error:
            self.stamp.check(self.path)
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        # Afterwards, so that no token of an edit gets through.
        self.stamp.check(self.path)
        if [len(part) for part in parts] != [size * len(span) for span in spans]:
            raise DataChanged(f"{self.path} changed while in use: it no longer has {self.tokens} tokens.")
        return [np.frombuffer(part, self.dtype) for part in parts]


def read_shards(wanted: Sequence[tuple[Shard, Sequence[range]]]) -> list[list[Tokens]]:
    """Those in an object store are read side by side."""
    if len(wanted) < 2 or not wanted[0][0].is_remote:
        return [shard.read(spans) for shard, spans in wanted]
    with ThreadPoolExecutor(READERS) as pool:
        return list(pool.map(Shard.read, *zip(*wanted, strict=True)))


class ShardReader:
    """Random access to the concatenation of shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        self.tokens = self._starts[-1]

    def locate(self, position: int) -> tuple[int, int]:
        """The shard, and the position in it."""
        index = bisect.bisect_right(self._starts, position) - 1
        return index, position - self._starts[index]

    def read_into(self, rows: Iterable[NDArray[np.int64]], starts: Sequence[int]) -> None:
        wanted: dict[int, list[tuple[range, NDArray[np.int64]]]] = defaultdict(list)
        for out, start in zip(rows, starts, strict=True):
            while len(out):
                index, first = self.locate(start)
                span = range(first, self._shards[index].tokens)[: len(out)]
                wanted[index].append((span, out[: len(span)]))
                out, start = out[len(span) :], start + len(span)
        read = read_shards([(self._shards[index], [span for span, _ in pieces]) for index, pieces in wanted.items()])
        for pieces, parts in zip(wanted.values(), read, strict=True):
            for (_, out), tokens in zip(pieces, parts, strict=True):
                out[:] = tokens
