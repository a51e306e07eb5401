"""Attention within segments, against each segment alone in fp64."""

import torch

from meshwright.ops.packed import Packing
from meshwright.ops.segments import Segments, attend_within, attend_within_backward
from tests.ops.attention_cases import reference
from tests.ops.calls import assert_near, moved


def documents(batch, positions):
    """Causal, with documents of one token, and other cuts in each sequence."""
    rows = [[1, 1, 3 + row, positions - 6 - row, 1] for row in range(batch)]
    return [(row, stretch, stretch) for row, lengths in enumerate(rows) for stretch in _stretches(lengths)]


def rectangles(batch, positions):
    """As in another rank's block: the first queries see the last keys."""
    return [(row, slice(0, 3 + 4 * row), slice(5 - 3 * row, positions)) for row in range(batch)]


def single_query(batch, positions):
    return [(batch - 1, slice(0, 1), slice(positions - 3, positions))]


def whole_sequences(batch, positions):
    return [(row, slice(0, positions), slice(0, positions)) for row in range(batch)]


def whole_rectangles(batch, positions):
    return whole_sequences(batch, positions)


def _stretches(lengths):
    return [slice(sum(lengths[:index]), sum(lengths[: index + 1])) for index in range(len(lengths))]


def segments_of(pattern, q):
    parts = pattern(*q.shape[:2])
    queries, keys = ([(part[0], part[side]) for part in parts] for side in (1, 2))
    lengths = [[at.stop - at.start for _, at in side] for side in (queries, keys)]
    if pattern in _CAUSAL:
        return Segments(Packing.of_documents(lengths[0], q.device))
    return Segments(Packing.of(*lengths, q.device), queries, keys)


def assert_segments_are_right(inputs, pattern, tolerance, device="cpu"):
    dout, q, k, v = inputs
    causal = pattern in _CAUSAL
    expected = [torch.zeros(shape, dtype=torch.float64) for shape in (q.shape, q.shape[:3], q.shape, k.shape, v.shape)]
    is_covered = torch.zeros(q.shape[:2], dtype=torch.bool)
    for row, queries, keys in pattern(*q.shape[:2]):
        at_q, at_k = (slice(row, row + 1), queries), (slice(row, row + 1), keys)
        alone = reference(dout[at_q], q[at_q], k[at_k], v[at_k], causal)
        for whole, at, part in zip(expected, (at_q, at_q, at_q, at_k, at_k), alone, strict=True):
            whole[at] = part.detach()
        is_covered[at_q] = True
    dout, q, k, v = moved(inputs, device)
    segments = segments_of(pattern, q)
    out, lse = attend_within(segments, q, k, v, causal)
    grads = attend_within_backward(segments, dout, q, k, v, out, lse, causal)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    assert (lse.cpu()[~is_covered] == -torch.inf).all()
    assert_near((out, lse.cpu().where(is_covered[..., None], 0), *grads), expected, tolerance)


_CAUSAL = documents, whole_sequences
PATTERNS = [documents, rectangles, single_query]
