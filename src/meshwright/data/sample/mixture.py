"""The stream that a run reads: the samples of one source, or of several in exact proportions, never drawn at random."""

import bisect
import copy
import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.data.corpus import Corpus
from meshwright.data.sample.rows import Rows
from meshwright.data.sample.samples import Samples
from meshwright.data.sample.state import Place
from meshwright.errors import InputError


def whole_weights(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the proportions of the weights as they are written: 0.7 and 0.3 give 7 and 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = math.lcm(*(share.denominator for share in shares))
    return [int(share * period) for share in shares]


class _Node(NamedTuple):
    weight: int
    first_source: int
    sides: "tuple[_Node, _Node] | None"

    def share(self, side: "_Node", positions: int) -> int:
        return (2 * positions * side.weight + self.weight) // (2 * self.weight)


class Interleaving:
    """Which source stands at a position, computed in whole numbers.

    The sources are the leaves of a Huffman tree, and each node shares the positions that reach it between its two
    sides, rounding to the nearest. So every run of `sum(weights)` positions has exactly the weights, and at any
    position a source is less than 2 samples from its share. Resumed runs depend on the arithmetic: do not change it.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        nodes = sorted(_Node(weight, source, None) for source, weight in enumerate(weights))
        while len(nodes) > 1:
            light, heavy = heapq.heappop(nodes), heapq.heappop(nodes)
            first_source = min(light.first_source, heavy.first_source)
            heapq.heappush(nodes, _Node(light.weight + heavy.weight, first_source, (light, heavy)))
        self._root = nodes[0]

    def locate(self, position: int) -> tuple[int, int]:
        """The source at `position`, and how many earlier positions it had."""
        node = self._root
        while node.sides:
            light, heavy = node.sides
            before = node.share(light, position)
            node, position = (light, before) if node.share(light, position + 1) > before else (heavy, position - before)
        return node.first_source, position

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source has."""
        counts, pending = {}, [(self._root, positions)]
        while pending:
            node, count = pending.pop()
            if node.sides:
                light, heavy = node.sides
                pending += [(light, node.share(light, count)), (heavy, count - node.share(light, count))]
            else:
                counts[node.first_source] = count
        return [counts[source] for source in sorted(counts)]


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
        self._places: Mapping[str, Place] = {}
        self._drawn_before = [0] * len(corpora)

    def resumed(self, position: int, places: Mapping[str, Place]) -> Self:
        """The stream from `position` on, where its sources, by fingerprint, had come to those places."""
        mixture = copy.copy(self)
        mixture.sources = [
            Samples(each.corpus, each.seq_len, each.seed, places.get(each.corpus.fingerprint, Place()))
            for each in self.sources
        ]
        mixture._places, mixture._drawn_before = places, self._turns(position)
        return mixture

    def places_at(self, position: int) -> dict[str, Place]:
        """A source that has left the mixture keeps its place, for it may come back."""
        drawn = zip(self.sources, self.counts(position), strict=True)
        return {**self._places, **{source.corpus.fingerprint: source.place_after(count) for source, count in drawn}}

    @property
    def tokens(self) -> int:
        return sum(source.corpus.tokens for source in self.sources)

    @property
    def has_conversations(self) -> bool:
        return any(source.corpus.packing for source in self.sources)

    @property
    def has_boundaries(self) -> bool:
        """Whether a sample may hold several conversations."""
        return any(source.corpus.packing and source.corpus.packing.rules.shares_samples for source in self.sources)

    @property
    def fingerprint(self) -> str:
        """Of the sources' contents alone."""
        return joint_fingerprint([source.corpus for source in self.sources])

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
        """How many of the first `positions` each source fills, from where the stream was resumed."""
        return [count - before for count, before in zip(self._turns(positions), self._drawn_before, strict=True)]

    def _turns(self, positions: int) -> list[int]:
        return [count for _, count in sorted(zip(self._order, self._interleaving.counts(positions), strict=True))]

    def locate(self, positions: range) -> dict[int, dict[int, int]]:
        """By source, and by row of `positions`: the position in that source's own stream."""
        places: dict[int, dict[int, int]] = defaultdict(dict)
        for row, position in enumerate(positions):
            leaf, own_position = self._interleaving.locate(position)
            places[self._order[leaf]][row] = own_position - self._drawn_before[self._order[leaf]]
        return places

    def read(self, positions: range) -> NDArray[np.int64]:
        """The tokens at each position, as [len(positions), seq_len + 1]."""
        return self.read_rows(positions).tokens

    def read_rows(self, positions: range, mask_at: int | None = None) -> Rows:
        tokens = np.empty((len(positions), self.seq_len + 1), dtype=np.int64)
        counted, starts = np.zeros((2, *tokens.shape), dtype=bool)
        for index, own in self.locate(positions).items():
            at, rows = list(own), self.sources[index].read_rows(list(own.values()), mask_at)
            tokens[at], counted[at], starts[at] = rows.tokens, rows.counted, rows.starts is not None and rows.starts
        # Also for a share of a batch that happens to be all text, so that every rank counts its attention alike.
        return Rows(tokens, counted, starts if mask_at is not None or self.has_boundaries else None)

    def counted_tokens(self, positions: range) -> int:
        """The divisor of the loss. It comes from the index, so no rank need read another's samples or ask for it."""
        if not self.has_conversations:
            return len(positions) * self.seq_len
        return sum(self.sources[i].counted_tokens(list(own.values())) for i, own in self.locate(positions).items())


def joint_fingerprint(corpora: Sequence[Corpus]) -> str:
    parts = sorted(corpus.fingerprint for corpus in corpora)
    return parts[0] if len(parts) == 1 else xxhash.xxh3_128_hexdigest(" ".join(parts).encode())


def _check_distinct(corpora: Sequence[Corpus]) -> None:
    seen: dict[str, Corpus] = {}
    for corpus in corpora:
        if twin := seen.get(corpus.scan.fingerprint):
            raise InputError(f"{twin.source} and {corpus.source} hold the same tokens. Name one, with both weights.")
        seen[corpus.scan.fingerprint] = corpus
