"""The endless stream of one source: which tokens stand at a position, as a pure function of the seed and the past.

An epoch's order is a keyed permutation that is computed, never stored. Resumed runs depend on every value of it, so
its constants and arithmetic must not change.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.data.chat.packing import Packing
from meshwright.data.corpus import Corpus
from meshwright.data.read.shards import ShardReader
from meshwright.data.sample.rows import Rows, starts_after
from meshwright.data.sample.state import Leg, Place

# A network of few bits mixes slowly, so it gets more rounds and more bits than a cipher's textbook minimum.
_ROUNDS = 12
_MIN_BITS = 4
_BLOCK = 4096
_UNREAD = Place()
RAREST_UNSEEN = 64
"""When fewer than one sample in so many is wholly unseen, an epoch is over: the search would hold training up."""


def permute(indices: NDArray[np.int64], count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Where the permutation of range(count) that belongs to (seed, epoch) sends each of `indices`."""
    return _walk(indices, count, seed, epoch, backwards=False)


def _walk(indices: NDArray[np.int64], count: int, seed: int, epoch: int, backwards: bool) -> NDArray[np.int64]:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ValueError(f"Indices must lie in range({count}).")
    bits = max(_MIN_BITS, (count - 1).bit_length())
    keys = [np.uint64(xxhash.xxh3_64_intdigest(f"{seed},{epoch},{i}".encode())) for i in range(_ROUNDS)]
    values = _feistel(indices.astype(np.uint64), bits, keys, backwards)
    # Cycle walking: following a value until it is back in range keeps the map a bijection.
    while (outside := values >= np.uint64(count)).any():
        values[outside] = _feistel(values[outside], bits, keys, backwards)
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[np.uint64], backwards: bool) -> NDArray[np.uint64]:
    """A bijection of range(2**bits), or its inverse. The halves may differ by one bit."""
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask, high_mask = np.uint64(2 ** int(low_bits) - 1), np.uint64(2 ** int(high_bits) - 1)
    for key in reversed(keys) if backwards else keys:
        low, high = (values >> high_bits, values & high_mask) if backwards else (values & low_mask, values >> low_bits)
        high = high ^ (_mix(low ^ key) & high_mask)
        values = np.bitwise_or(high << low_bits, low) if backwards else np.bitwise_or(low << high_bits, high)
    return values


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _are_unseen(ids: NDArray[np.int64], seq_len: int, tokens: int, place: Place) -> NDArray[np.bool_]:
    """For each of those samples, whether it shares no token with any that the place's epoch has drawn."""
    unseen = np.ones(len(ids), dtype=bool)
    for number, leg in enumerate(place.legs):
        count, before = (tokens - 1) // leg.seq_len, replace(place, legs=place.legs[:number])
        first, last = ids * seq_len // leg.seq_len, np.minimum(((ids + 1) * seq_len - 1) // leg.seq_len, count - 1)
        for offset in range(seq_len // leg.seq_len + 2):
            rows = np.flatnonzero(unseen & (first + offset <= last))
            if not rows.size:
                break
            rows = rows[_walk(first[rows] + offset, count, leg.seed, place.epoch, backwards=True) < leg.cursor]
            unseen[rows[_are_unseen(first[rows] + offset, leg.seq_len, tokens, before)]] = False
    return unseen


@functools.lru_cache(512)
def _unseen_block(leg: Leg, block: int, tokens: int, before: Place) -> NDArray[np.int64]:
    """The indices that the leg draws, in one block of its order from its cursor on."""
    count, first = (tokens - 1) // leg.seq_len, leg.cursor + block * _BLOCK
    indices = np.arange(first, min(first + _BLOCK, count))
    return indices[_are_unseen(permute(indices, count, leg.seed, before.epoch), leg.seq_len, tokens, before)]


class Samples:
    """Sample i is tokens i*seq_len to (i+1)*seq_len inclusive. Each epoch visits every sample once.

    Position 0 is the first sample after `place`. If that epoch began with another length or seed, the rest of it is the
    samples that share no token with any drawn so far. The samples of conversations are those of their packing.
    """

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, place: Place = _UNREAD) -> None:
        assert not corpus.index or (corpus.packing and corpus.packing.rules.seq_len == seq_len)
        corpus.check_length(seq_len, global_batch=1)
        self.corpus, self.seq_len, self.seed, self.place = corpus, seq_len, seed, place
        self.per_epoch = corpus.sample_count(seq_len)
        self._reader = ShardReader(corpus.shards)
        # Packed with another length, conversations are another source. So only the seed can differ between their legs.
        self._tokens = self.per_epoch * seq_len + 1 if corpus.packing else corpus.tokens
        alike = [leg for leg in place.legs if (leg.seq_len, leg.seed) == (seq_len, seed)]
        self._leg, self._before = alike[-1] if alike else Leg(seq_len, seed, 0), place
        if place.legs and place.legs[-1] is self._leg:
            self._before = replace(place, legs=place.legs[:-1])
        elif place.legs and self._is_nearly_all_seen():
            self._leg, self._before = Leg(seq_len, seed, 0), Place(place.epoch + 1)
        self._block_starts = [0]

    def ids(self, positions: Sequence[int]) -> NDArray[np.int64]:
        """The sample at each position of the stream."""
        epochs, ids = np.array([self._slot(position) for position in positions], dtype=np.int64).reshape(-1, 2).T
        for epoch in np.unique(epochs):
            inside = epochs == epoch
            ids[inside] = self.order(int(epoch), ids[inside])
        return ids

    def order(self, epoch: int, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return permute(indices, self.per_epoch, self.seed, epoch)

    def place_after(self, count: int) -> Place:
        """Once the first `count` positions are drawn."""
        if not count:
            return self.place
        epoch, index = self._slot(count - 1)
        earlier = self._before.legs if epoch == self._before.epoch else ()
        return Place(epoch, (*earlier, replace(self._leg, cursor=index + 1)))

    def read(self, positions: Sequence[int]) -> NDArray[np.int64]:
        """The tokens at each position, as [len(positions), seq_len + 1]."""
        rows = np.empty((len(positions), self.seq_len + 1), dtype=np.int64)
        if self.corpus.packing and self.corpus.chat:
            rows.fill(self.corpus.chat.stop_ids[0])  # Any id would do for padding.
            self._read_packed(rows, self.ids(positions).tolist(), self.corpus.packing)
            return rows
        starts = [int(sample) * self.seq_len for sample in self.ids(positions)]
        self._reader.read_into(rows, starts)
        self.corpus.check_read(rows, starts)
        return rows

    def read_rows(self, positions: Sequence[int], mask_at: int | None) -> Rows:
        """`mask_at` is the token that ends a document of text, where attention is to stop there."""
        tokens = self.read(positions)
        if packing := self.corpus.packing:
            counted, starts = packing.marks(self.ids(positions).tolist())
            return Rows(tokens, counted, starts if packing.rules.shares_samples else None)
        counted = np.broadcast_to(np.arange(self.seq_len + 1) > 0, tokens.shape)
        return Rows(tokens, counted, None if mask_at is None else starts_after(tokens, mask_at))

    def _read_packed(self, rows: NDArray[np.int64], samples: Sequence[int], packing: Packing) -> None:
        contents = [(row, each) for row, sample in zip(rows, samples, strict=True) for each in packing.contents(sample)]
        parts, starts = [row[place] for row, (_, _, place) in contents], [span.start for _, (_, span, _) in contents]
        self._reader.read_into(parts, starts)
        for part, start in zip(parts, starts, strict=True):
            self.corpus.check_read(part[None], [start])

    def counted_tokens(self, positions: Sequence[int]) -> int:
        """Of the samples at those positions, the tokens that count in the loss."""
        packing = self.corpus.packing
        return int(packing.counted[self.ids(positions)].sum()) if packing else len(positions) * self.seq_len

    def _slot(self, position: int) -> tuple[int, int]:
        """The epoch of a position, and its index in that epoch's order."""
        beyond_start = self._leg.cursor + position
        if self._before.legs:
            starts = self._search_up_to(position)
            if position < starts[-1]:
                block = bisect.bisect_right(starts, position) - 1
                return self._before.epoch, int(self._block(block)[position - starts[block]])
            beyond_start = self.per_epoch + position - starts[-1]
        epochs, index = divmod(beyond_start, self.per_epoch)
        return self._before.epoch + epochs, index

    def _search_up_to(self, position: int) -> list[int]:
        """The position at which each block begins, to one beyond that position or to the epoch's end."""
        starts = self._block_starts
        while starts[-1] <= position and self._leg.cursor + (len(starts) - 1) * _BLOCK < self.per_epoch:
            # Two threads read, so the shared list is replaced and never changed.
            starts = starts.copy() if starts is self._block_starts else starts
            starts.append(starts[-1] + len(self._block(len(starts) - 1)))
        self._block_starts = starts
        return starts

    def _block(self, number: int) -> NDArray[np.int64]:
        return _unseen_block(self._leg, number, self._tokens, self._before)

    def _is_nearly_all_seen(self) -> bool:
        """A source of one block is searched to its end in any case."""
        if self.per_epoch <= _BLOCK:
            return False
        spread = np.arange(_BLOCK) * self.per_epoch // _BLOCK
        return bool(_are_unseen(spread, self.seq_len, self._tokens, self.place).mean() < 1 / RAREST_UNSEEN)


def digest(rows: NDArray[np.int64], first_row: int) -> int:
    """A hash of the global batch's rows from `first_row` on. The ranks' digests add up, mod 2**64, to the batch's."""
    tokens = np.asarray(rows, dtype="<i8")
    return sum(xxhash.xxh3_64_intdigest(row.tobytes(), seed=i) for i, row in enumerate(tokens, first_row)) % 2**64
