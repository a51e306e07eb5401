"""The stream that a run reads: the samples of one source, or of several in exact proportions."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.data.corpus import Corpus
from meshwright.data.interleave import Interleaving, whole_weights
from meshwright.data.samples import Samples
from meshwright.errors import InputError


class Mixture:
    """Each source gives its samples in the order that it would have alone, and makes its own epochs."""

    def __init__(self, corpora: Sequence[Corpus], weights: Sequence[float] | None, seq_len: int, seed: int) -> None:
        """Without weights, the sources are mixed by their size."""
        _check_distinct(corpora)
        self.seq_len = seq_len
        self.sources = [Samples(corpus, seq_len, seed) for corpus in corpora]
        self.weights = whole_weights(weights or [source.per_epoch for source in self.sources])
        # By content, so that neither the paths nor the order of the list leave a trace in the stream.
        self._order = sorted(range(len(corpora)), key=lambda index: corpora[index].fingerprint)
        self._interleaving = Interleaving([self.weights[index] for index in self._order])

    @property
    def tokens(self) -> int:
        return sum(source.corpus.tokens for source in self.sources)

    @property
    def fingerprint(self) -> str:
        """Of the tokens alone."""
        parts = [self.sources[index].corpus.fingerprint for index in self._order]
        return parts[0] if len(parts) == 1 else xxhash.xxh3_128_hexdigest(" ".join(parts).encode())

    @property
    def proportions(self) -> str:
        """Such as `7:3`, in the order of the sources' fingerprints."""
        return ":".join(str(self.weights[index]) for index in self._order)

    @property
    def per_epoch(self) -> int:
        """The positions before the first sample comes again."""

        def repeats(positions: int) -> bool:
            return any(count > s.per_epoch for count, s in zip(self.counts(positions), self.sources, strict=True))

        return bisect.bisect_left(range(sum(source.per_epoch for source in self.sources) + 1), True, key=repeats) - 1

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source fills."""
        return [count for _, count in sorted(zip(self._order, self._interleaving.counts(positions), strict=True))]

    def locate(self, positions: range) -> dict[int, dict[int, int]]:
        """By source, and by row of `positions`: the position in that source's own stream."""
        places: dict[int, dict[int, int]] = defaultdict(dict)
        for row, position in enumerate(positions):
            leaf, own_position = self._interleaving.locate(position)
            places[self._order[leaf]][row] = own_position
        return places

    def read(self, positions: range) -> NDArray[np.int64]:
        """The tokens at each position, as [len(positions), seq_len + 1]."""
        rows = np.empty((len(positions), self.seq_len + 1), dtype=np.int64)
        for index, own in self.locate(positions).items():
            rows[list(own)] = self.sources[index].read(list(own.values()))
        return rows


def _check_distinct(corpora: Sequence[Corpus]) -> None:
    seen: dict[str, Corpus] = {}
    for corpus in corpora:
        if twin := seen.get(corpus.fingerprint):
            raise InputError(f"{twin.source} and {corpus.source} hold the same tokens. Name one, with both weights.")
        seen[corpus.fingerprint] = corpus
