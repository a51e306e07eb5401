"""One pass over a token stream, for its fingerprint and the range of its ids."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from meshwright.data.prepare.cache import cache_key, locked
from meshwright.data.prepare.progress import progress
from meshwright.data.read.token_files import Shard, Tokens, check_sequences

CHUNK_TOKENS = 2**22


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


class Fingerprint:
    """A hash of token values alone: their width, byte order and division into chunks leave no trace."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def update(self, tokens: Tokens) -> None:
        self._hash.update(np.ascontiguousarray(tokens, dtype="<i8").data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


def scan(shards: Sequence[Shard], cache: Path) -> Scan:
    """Scan a stream of at least one token. The result for a long one is remembered in `cache`."""
    if sum(shard.tokens for shard in shards) <= CHUNK_TOKENS:
        return _scan(shards)
    files = [path for shard in shards for path in (shard.path, shard.index) if path]
    recipe = f"scan 1 {[shard.stamp.changed_ns for shard in shards]}"
    entry = cache / f"scan-{cache_key(files, recipe)}.json"
    result = _recall(entry)
    try:
        if result is None:
            with locked(entry):
                result = _recall(entry) or _scan(shards)
                entry.write_text(json.dumps(asdict(result)))
    except OSError:  # A cache that cannot be written costs time, and nothing else.
        return result or _scan(shards)
    return result


def _recall(entry: Path) -> Scan | None:
    try:
        fields = json.loads(entry.read_text())
        return Scan(fields["fingerprint"], Occurrence(**fields["lowest"]), Occurrence(**fields["highest"]))
    except (OSError, ValueError, KeyError, TypeError):  # Absent, or half written.
        return None


def _scan(shards: Sequence[Shard]) -> Scan:
    fingerprint = Fingerprint()
    extremes: list[Occurrence] = []
    with progress("Checking token ids", total=sum(shard.tokens for shard in shards)) as advance:
        for index, shard in enumerate(shards):
            if shard.index:
                check_sequences(shard.index)
            for start in range(0, shard.tokens, CHUNK_TOKENS):
                [chunk] = shard.read([range(start, shard.tokens)[:CHUNK_TOKENS]])
                fingerprint.update(chunk)
                extremes += [Occurrence(int(chunk[i]), index, start + int(i)) for i in (chunk.argmin(), chunk.argmax())]
                extremes = [min(extremes, key=lambda found: found.id), max(extremes, key=lambda found: found.id)]
                advance(len(chunk))
    return Scan(str(fingerprint), *extremes)
