"""A rank's attention masks: documents and sliding windows. They are worked out on the host, so a step never waits.

A rank's positions ascend, so in its own block each document is one causal stretch. In another rank's block, all
visible keys come before all queries. Only one document of a sequence can reach from those to these, as a rectangle.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshwright.comm.group import Group
from meshwright.ops.band import Band, Piece, band_pieces
from meshwright.ops.device import to_device
from meshwright.ops.packed import Packing
from meshwright.ops.segments import Segments, Stretch
from meshwright.parallel.context import Mask, visible_parts
from meshwright.spec.partition import zigzag_positions

Ids = NDArray[np.int64]


class Documents(NamedTuple):
    positions: Tensor
    """[sequences, positions]: where each of this rank's tokens stands in its document."""
    segments: Sequence[Segments]
    """For the block of each rank of the ring."""
    attended_pairs: int
    """Of this rank's queries and any keys."""
    beginnings: Ids
    """As `positions`, on the host: where in its sequence each token's document begins."""
    bands: dict[int, list[Band]]
    """By window, as far as layers have asked for them."""


class DocumentFinder:
    def __init__(self, seq_len: int, ring: Group, device: torch.device) -> None:
        self._own, self._device = ring.index, device
        self._held = [np.array(zigzag_positions(seq_len, ring.size, index)) for index in range(ring.size)]

    def find(self, starts: NDArray[np.bool_]) -> Documents:
        """`starts` marks the first token of each document, in whole sequences. A document is known by that position."""
        beginnings = np.maximum.accumulate(starts * np.arange(starts.shape[1]), axis=1)
        own = beginnings[:, self._held[self._own]]
        positions = self._held[self._own] - own
        segments = [
            self._own_block(own) if owner == self._own else self._other_block(own, owner)
            for owner in range(len(self._held))
        ]
        on_device = to_device(torch.from_numpy(np.ascontiguousarray(positions)), self._device)
        return Documents(on_device, segments, int((positions + 1).sum()), own, {})

    def _own_block(self, beginnings: Ids) -> Segments:
        is_first = np.diff(beginnings, axis=1, prepend=-1) != 0
        lengths = np.diff(np.flatnonzero(is_first), append=beginnings.size).tolist()
        return Segments(Packing.of_documents(lengths, self._device))

    def _other_block(self, beginnings: Ids, owner: int) -> Segments:
        visible_queries, visible_keys = visible_parts(self._own, owner, beginnings.shape[1])
        key_positions = self._held[owner][visible_keys]
        queries: list[Stretch] = []
        keys: list[Stretch] = []
        for sequence, documents in enumerate(beginnings[:, visible_queries]):
            if (first_key := int(key_positions.searchsorted(documents[0]))) < len(key_positions):
                queries.append((sequence, slice(0, int(documents.searchsorted(documents[0], side="right")))))
                keys.append((sequence, slice(first_key, len(key_positions))))
        query_lengths, key_lengths = ([at.stop - at.start for _, at in side] for side in (queries, keys))
        return Segments(Packing.of(query_lengths, key_lengths, self._device), queries, keys)


class AttentionMasks:
    def __init__(self, ring: Group, device: torch.device) -> None:
        self._ring, self._device = ring, device
        self._plain: dict[tuple[int, int], dict[int, list[Band]]] = {}

    def of(self, sequences: int, seq_len: int, documents: Documents | None, window: int | None) -> Mask:
        """For a micro-batch, in a layer whose queries see that many keys, their own included."""
        if window is None or window >= seq_len:
            return documents.segments if documents else None
        known = documents.bands if documents else self._plain.setdefault((sequences, seq_len), {})
        if window not in known:
            size, index = self._ring.size, self._ring.index
            held = [np.array(zigzag_positions(seq_len, size, owner)) for owner in range(size)]
            beginnings = documents.beginnings if documents else np.zeros((sequences, seq_len // size), dtype=np.int64)
            known[window] = []
            for owner, positions in enumerate(held):
                queries, keys = visible_parts(index, owner, len(positions))
                pieces = _block_pieces(held[index][queries], beginnings[:, queries], positions[keys], window)
                known[window].append(Band(list(pieces), self._device))
        return known[window]


def _block_pieces(queries: Ids, beginnings: Ids, keys: Ids, window: int) -> Iterator[Piece]:
    """From the positions of a block's queries and keys to the rows of its pieces."""
    key_runs = list(_runs(keys, np.zeros_like(keys)))
    for sequence, documents in enumerate(beginnings):
        for first_query, run in _runs(queries, documents):
            for first_key, key_run in key_runs:
                seen = range(max(key_run.start, int(documents[first_query])), min(key_run.stop, run.stop))
                to_q = sequence * len(queries) + first_query - run.start
                to_k = sequence * len(keys) + first_key - key_run.start
                for q, k, causal in band_pieces(run, seen, window) if seen else ():
                    rows = range(q.start + to_q, q.stop + to_q, q.step), range(k.start + to_k, k.stop + to_k, k.step)
                    yield Piece(*rows, causal)


def _runs(positions: Ids, documents: Ids) -> Iterator[tuple[int, range]]:
    """The stretches of consecutive positions within one document, each with the index of its first."""
    cuts = np.flatnonzero((np.diff(positions) != 1) | (np.diff(documents) != 0)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(positions)]):
        yield start, range(positions[start], positions[start] + stop - start)
