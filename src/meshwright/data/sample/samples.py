"""The endless stream of one source: which tokens stand at a position, as a pure function of the seed.

An epoch's order is a keyed permutation that is computed, never stored. Resumed runs depend on every value of it, so
its constants and arithmetic must not change.
"""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.data.corpus import Corpus
from meshwright.data.read.token_files import ShardReader
from meshwright.errors import InputError

# A network of few bits mixes slowly, so it gets more rounds and more bits than a cipher's textbook minimum.
_ROUNDS = 12
_MIN_BITS = 4


def permute(indices: NDArray[np.int64], count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where the permutation of range(count) that belongs to (seed, epoch) sends each of `indices`."""
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ValueError(f"Indices must lie in range({count}).")
    bits = max(_MIN_BITS, (count - 1).bit_length())
    keys = [np.uint64(xxhash.xxh3_64_intdigest(f"{seed},{epoch},{i}".encode())) for i in range(_ROUNDS)]
    values = _feistel(indices.astype(np.uint64), bits, keys)
    # Cycle walking: following a value until it is back in range keeps the map a bijection.
    while (outside := values >= np.uint64(count)).any():
        values[outside] = _feistel(values[outside], bits, keys)
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    """A bijection of range(2**bits). The halves may differ by one bit."""
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask, high_mask = np.uint64(2 ** int(low_bits) - 1), np.uint64(2 ** int(high_bits) - 1)
    for key in keys:
        low = values & low_mask
        high = (values >> low_bits) ^ (_mix(low ^ key) & high_mask)
        values = np.bitwise_or(low << high_bits, high)
    return values


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Samples:
    """Sample i is tokens i*seq_len to (i+1)*seq_len inclusive. Each epoch visits every sample once."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int) -> None:
        corpus.check_length(seq_len, global_batch=1)
        self.corpus = corpus
        self.seq_len = seq_len
        self.seed = seed
        self.per_epoch = corpus.sample_count(seq_len)
        self._reader = ShardReader(corpus.shards)

    def ids(self, positions: Sequence[int]) -> NDArray[np.int64]:
        """The sample at each position of the stream."""
        epochs, ids = np.divmod(np.array(positions, dtype=np.int64), self.per_epoch)
        for epoch in np.unique(epochs):
            inside = epochs == epoch
            ids[inside] = permute(ids[inside], self.per_epoch, self.seed, int(epoch))
        return ids

    def read(self, positions: Sequence[int]) -> NDArray[np.int64]:
        """The tokens at each position, as [len(positions), seq_len + 1]."""
        rows = np.empty((len(positions), self.seq_len + 1), dtype=np.int64)
        for row, sample in zip(rows, self.ids(positions), strict=True):
            self._reader.read_into(row, start=int(sample) * self.seq_len)
        # The ids were checked at the start, and a file may be overwritten since.
        if rows.size and (rows.min() < self.corpus.scan.lowest.id or rows.max() > self.corpus.scan.highest.id):
            raise InputError(f"{self.corpus.source} changed while in use: it holds token ids that it did not before.")
        return rows


def digest(rows: NDArray[np.int64], first_row: int) -> int:
    """A hash of the global batch's rows from `first_row` on. The ranks' digests add up, mod 2**64, to the batch's."""
    tokens = np.asarray(rows, dtype="<i8")
    return sum(xxhash.xxh3_64_intdigest(row.tobytes(), seed=i) for i, row in enumerate(tokens, first_row)) % 2**64
