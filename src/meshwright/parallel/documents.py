"""The document mask of one micro-batch on one rank. It is worked out on the host, so that a step need never ask.

A rank's positions ascend, so in its own block each document is one causal stretch. In another rank's block, all
visible keys come before all queries. Only one document of a sequence can reach from those to these, as a rectangle.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshwright.comm.group import Group
from meshwright.ops.device import to_device
from meshwright.ops.packed import Packing
from meshwright.ops.segments import Segments, Stretch
from meshwright.parallel.context import visible_parts
from meshwright.spec.partition import zigzag_positions

Ids = NDArray[np.int64]


class Documents(NamedTuple):
    positions: Tensor
    """[sequences, positions]: where each of this rank's tokens stands in its document."""
    segments: Sequence[Segments]
    """For the block of each rank of the ring."""
    attended_pairs: int
    """Of this rank's queries and any keys."""


class DocumentFinder:
    def __init__(self, end_id: int, seq_len: int, ring: Group, device: torch.device) -> None:
        self._end_id, self._own, self._device = end_id, ring.index, device
        self._held = [np.array(zigzag_positions(seq_len, ring.size, index)) for index in range(ring.size)]

    def find(self, tokens: Ids) -> Documents:
        """`tokens` are whole sequences. A document is known by the position at which it begins."""
        beginnings = np.zeros_like(tokens)
        beginnings[:, 1:] = np.where(tokens[:, :-1] == self._end_id, np.arange(1, tokens.shape[1]), 0)
        beginnings = np.maximum.accumulate(beginnings, axis=1)
        own = beginnings[:, self._held[self._own]]
        positions = self._held[self._own] - own
        segments = [
            self._own_block(own) if owner == self._own else self._other_block(own, owner)
            for owner in range(len(self._held))
        ]
        on_device = to_device(torch.from_numpy(np.ascontiguousarray(positions)), self._device)
        return Documents(on_device, segments, int((positions + 1).sum()))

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
