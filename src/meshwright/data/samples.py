"""The endless stream of one source: which tokens stand at a position, as a pure function of the seed."""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.data.corpus import Corpus
from meshwright.data.shards import ShardReader
from meshwright.data.shuffle import permute
from meshwright.errors import InputError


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
