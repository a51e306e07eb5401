"""The check of a token stream before a run: its fingerprint and the range of its ids, in bounded time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from meshwright.data.prepare.progress import progress
from meshwright.data.read.megatron import check_sequences
from meshwright.data.read.shards import READERS, Shard, ShardReader, Tokens, read_shards
from meshwright.storage.cache import cache_key, remembered

CHUNK_TOKENS = 2**22
WHOLE_TOKENS = 2**26
"""A longer stream is sampled. Checkpoints keep its fingerprint, so this and the windows must not change."""
WINDOWS, WINDOW_TOKENS = 4096, 1024
_SAMPLED = "s"
_SAMPLED_INDICES = 16


@dataclass(frozen=True)
class Occurrence:
    """A token id, and where it first stands."""

    id: int
    shard: int
    position: int


@dataclass(frozen=True)
class Scan:
    fingerprint: str
    lowest: Occurrence
    highest: Occurrence

    @property
    def is_sampled(self) -> bool:
        return self.fingerprint.startswith(_SAMPLED)


class Fingerprint:
    """A hash of token values alone: their width, byte order and division into chunks leave no trace."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def update(self, tokens: Tokens) -> None:
        self._hash.update(np.ascontiguousarray(tokens, dtype="<i8").data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


def scan(shards: Sequence[Shard], cache: Path) -> Scan:
    """Of a stream of at least one token."""
    if sum(shard.tokens for shard in shards) <= WHOLE_TOKENS:
        return scan_whole(shards, cache)
    # The stamps are at hand, and asking for each file again would take longer than the sample.
    held = [(str(shard.path), shard.dtype, shard.stamp[:3]) for shard in shards]
    return remembered(cache / f"sample-{cache_key([], f'1 {held!a}')}.json", Scan, lambda: sample(shards))


def scan_whole(shards: Sequence[Shard], cache: Path) -> Scan:
    remote = [(str(shard.path), shard.stamp, shard.dtype) for shard in shards if shard.is_remote]
    if not remote and sum(shard.tokens for shard in shards) <= CHUNK_TOKENS:
        return _scan(shards)
    files = [path for shard in shards for path in (shard.path, shard.index) if isinstance(path, Path)]
    recipe = f"scan 1 {[shard.stamp.changed_ns for shard in shards]}{''.join(s.dtype for s in shards if s.is_bare)}"
    return remembered(
        cache / f"scan-{cache_key(files, recipe + ''.join(map(ascii, remote)))}.json", Scan, lambda: _scan(shards)
    )


def _scan(shards: Sequence[Shard]) -> Scan:
    fingerprint = Fingerprint()
    extremes: list[Occurrence] = []
    with progress("Checking token ids", total=sum(shard.tokens for shard in shards)) as advance:
        for index, start, chunk in _chunks(shards):
            fingerprint.update(chunk)
            extremes += [Occurrence(int(chunk[i]), index, start + int(i)) for i in (chunk.argmin(), chunk.argmax())]
            extremes = [min(extremes, key=lambda found: found.id), max(extremes, key=lambda found: found.id)]
            advance(len(chunk))
    return Scan(str(fingerprint), *extremes)


def _chunks(shards: Sequence[Shard]) -> Iterator[tuple[int, int, Tokens]]:
    """In order, each with its shard and its place in that. Small files are read several at a time."""
    groups: list[list[tuple[int, range]]] = []
    room = 0
    for index, shard in enumerate(shards):
        if shard.index:
            check_sequences(shard.index)
        for span in (range(start, shard.tokens)[:CHUNK_TOKENS] for start in range(0, shard.tokens, CHUNK_TOKENS)):
            if len(span) > room:
                groups.append([])
                room = CHUNK_TOKENS
            groups[-1].append((index, span))
            room -= len(span)
    for group in groups:
        read = read_shards([(shards[index], [span]) for index, span in group])
        yield from ((index, span.start, chunk) for (index, span), [chunk] in zip(group, read, strict=True))


def sample(shards: Sequence[Shard]) -> Scan:
    """Evenly spaced windows, from the first token to the last. Like the whole, they know nothing of the sharding."""
    indices = [shard.index for shard in shards if shard.index]
    for index in indices[:: -(-len(indices) // _SAMPLED_INDICES) or 1]:
        check_sequences(index, most_chunks=1)
    reader, rows = ShardReader(shards), np.empty((WINDOWS, WINDOW_TOKENS), np.int64)
    starts = [number * (reader.tokens - WINDOW_TOKENS) // (WINDOWS - 1) for number in range(WINDOWS)]
    step = -(-WINDOWS // READERS)
    with ThreadPoolExecutor(READERS) as pool:
        list(
            pool.map(lambda at: reader.read_into(rows[at : at + step], starts[at : at + step]), range(0, WINDOWS, step))
        )
    fingerprint = Fingerprint()
    for values in (np.array([reader.tokens]), rows):
        fingerprint.update(values)
    places = (divmod(int(flat), WINDOW_TOKENS) for flat in (rows.argmin(), rows.argmax()))
    extremes = (Occurrence(int(rows[row, at]), *reader.locate(starts[row] + at)) for row, at in places)
    return Scan(f"{_SAMPLED}{fingerprint}", *extremes)
