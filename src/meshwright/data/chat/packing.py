"""The index of a token stream's conversations, and their packing into samples.

Resumed runs depend on which conversations share a sample, so the packing's rules must not change.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.data.read.shards import Tokens

Numbers = NDArray[np.int64]


class ConversationIndex:
    """It is stored as pairs of lengths: tokens that do not count in the loss, then tokens that do.

    A conversation has a pair for each turn of the assistant, and a last one whose second length is 0.
    """

    def __init__(self, lengths: Tokens) -> None:
        self._edges = np.cumsum(lengths, dtype=np.int64)
        self._counted_by_pair = np.concatenate([[0], np.cumsum(lengths[1::2], dtype=np.int64)])
        self.bounds: Numbers = np.concatenate([[0], self._edges[1::2][lengths[1::2] == 0]])
        """Conversation i is the tokens from bounds[i] up to bounds[i + 1]."""

    def is_counted(self, span: range) -> NDArray[np.bool_]:
        return np.asarray(self._edges.searchsorted(np.arange(span.start, span.stop), side="right") % 2 == 1)

    def counted_before(self, positions: Numbers) -> Numbers:
        stretch = self._edges.searchsorted(positions, side="right")
        return np.asarray(self._counted_by_pair[stretch // 2] + stretch % 2 * (positions - self._edges[stretch - 1]))


class PackingRules(NamedTuple):
    seq_len: int
    cuts: bool = False
    """Whether a conversation that is too long is cut, and not left out."""
    fewest_samples: int = 1
    """Conversations that would fill fewer are spread over so many."""
    shares_samples: bool = True
    """False for a model in which the tokens of a sample cannot be kept apart."""


class Packing:
    """Whole conversations in samples of seq_len + 1 tokens, each followed by padding."""

    def __init__(self, index: ConversationIndex, rules: PackingRules) -> None:
        self.index, self.rules = index, rules
        room, starts, whole = rules.seq_len + 1, index.bounds[:-1], np.diff(index.bounds)
        self._lengths = np.minimum(whole, room)
        counted = index.counted_before(starts + self._lengths) - index.counted_before(starts)
        is_kept = (counted > 0) & ((whole <= room) | rules.cuts)
        kept = np.flatnonzero(is_kept)
        self.conversations, self.longest, self.tokens = len(kept), int(whole.max()), int(self._lengths[kept].sum())
        self.left_out, self.cut = len(whole) - len(kept), int((is_kept & (whole > room)).sum())
        self.counted_lost = int(index.counted_before(index.bounds[-1:])[0] - counted[kept].sum())
        """The tokens of the assistant that are left out or cut off."""
        samples = _best_fit(kept, self._lengths, room) if rules.shares_samples else kept[:, None].tolist()
        samples = _spread(samples, min(rules.fewest_samples, len(kept)))
        self._members = np.array([each for sample in samples for each in sample], dtype=np.int64)
        self._firsts = np.cumsum([0, *map(len, samples)])
        self.counted: Numbers = np.diff(np.concatenate([[0], counted[self._members].cumsum()])[self._firsts])
        """For each sample, its tokens that count in the loss. That is never 0."""

    @property
    def samples(self) -> int:
        return len(self.counted)

    def contents(self, sample: int) -> list[tuple[int, range, slice]]:
        """Each conversation's number, its tokens in the stream, and their place in the sample."""
        contents, at = [], 0
        for number in self._members[self._firsts[sample] : self._firsts[sample + 1]].tolist():
            start, length = int(self.index.bounds[number]), int(self._lengths[number])
            contents.append((number, range(start, start + length), slice(at, at + length)))
            at += length
        return contents

    def marks(self, samples: Sequence[int]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each token of those samples: whether it counts, and whether it begins a conversation or the padding."""
        counted, starts = np.zeros((2, len(samples), self.rules.seq_len + 1), dtype=bool)
        for row, sample in enumerate(samples):
            for _, span, place in self.contents(sample):
                counted[row, place] = self.index.is_counted(span)
                starts[row, place.stop : place.stop + 1] = self.rules.shares_samples
        return counted, starts


def _best_fit(numbers: Numbers, lengths: Numbers, room: int) -> list[list[int]]:
    """Best-fit decreasing: the longest first, each into the fullest sample that has room for it."""
    in_order = numbers[np.argsort(-lengths[numbers], kind="stable")]
    samples: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    for number, length in zip(in_order.tolist(), lengths[in_order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            samples.append([])
            free, sample = room, samples[-1]
        else:
            sample = with_room[free := rooms[at]].pop()
            if not with_room[free]:
                del rooms[at]
        sample.append(number)
        if not with_room[free - length]:
            bisect.insort(rooms, free - length)
        with_room[free - length].append(sample)
    return samples


def _spread(samples: list[list[int]], count: int) -> list[list[int]]:
    """Halves the sample with the most conversations until there are `count`."""
    if len(samples) >= count:
        return samples
    heap = sorted((-len(sample), sample) for sample in samples)
    while len(heap) < count:
        _, fullest = heapq.heappop(heap)
        for half in (fullest[::2], fullest[1::2]):
            heapq.heappush(heap, (-len(half), half))
    return sorted(sample for _, sample in heap)
