"""Packing, on indices alone."""

import random

import numpy as np
import pytest

from meshwright.data.chat.packing import ConversationIndex, Packing, PackingRules


def packed(conversations, *rules):
    """Each conversation is its lengths in the index."""
    return Packing(ConversationIndex(np.concatenate(conversations).astype(np.uint32)), PackingRules(*rules))


def members(packing):
    return [[number for number, _, _ in packing.contents(sample)] for sample in range(packing.samples)]


@pytest.mark.parametrize("seed", range(20))
def test_each_conversation_is_whole_in_one_sample_or_counted_as_lost(seed):
    rng = random.Random(seed)
    lengths = [[*rng.choices(range(1, 12), k=2 * rng.randint(1, 3)), rng.randint(0, 2), 0] for _ in range(60)]
    masks = [[at % 2 == 1 for at, length in enumerate(each) for _ in range(length)] for each in lengths]
    seq_len, cuts, fewest = rng.choice([9, 30, 500]), rng.random() < 0.5, rng.choice([1, 8, 100])
    packing, room = packed(lengths, seq_len, cuts, fewest), seq_len + 1
    kept = [n for n, mask in enumerate(masks) if len(mask) <= room or (cuts and any(mask[:room]))]
    assert sorted(n for sample in members(packing) for n in sample) == kept
    assert (packing.left_out, packing.cut) == (60 - len(kept), sum(len(masks[n]) > room for n in kept))
    assert packing.counted_lost == sum(map(sum, masks)) - sum(sum(masks[n][:room]) for n in kept)
    assert packing.samples >= min(fewest, len(kept))
    counted, starts = packing.marks(range(packing.samples))
    for row, sample in enumerate(members(packing)):
        mask = [each for n in sample for each in masks[n][:room]]
        assert counted[row].tolist() == mask + [False] * (room - len(mask))
        assert 0 < packing.counted[row] == sum(mask)
        ends = np.cumsum([len(masks[n][:room]) for n in sample])
        assert np.flatnonzero(starts[row]).tolist() == ends[ends < room].tolist()


def test_the_packing_that_resumed_runs_depend_on_stays():
    lengths = [[1, length - 1, 0, 0] for length in (3, 7, 5, 2, 5, 4, 6, 3)]
    assert members(packed(lengths, 9)) == [[1, 0], [6, 5], [2, 4], [7, 3]]
    assert members(packed(lengths, 99, False, 3)) == [[1, 5], [2, 7], [6, 4, 0, 3]]
    assert members(packed(lengths, 9, False, 1, False)) == [[n] for n in range(8)]


def test_little_is_padding():
    rng = random.Random(0)
    packing = packed([[1, int(rng.lognormvariate(5.5, 0.8)) + 1, 1, 0] for _ in range(5000)], 2048)
    assert packing.tokens / (packing.samples * 2049) > 0.99
