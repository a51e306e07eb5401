import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.data.sample.samples import permute


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(count=st.integers(1, 3000), seed=st.integers(-(2**70), 2**70), epoch=st.integers(0, 10**6))
def test_is_a_bijection_that_can_be_evaluated_anywhere(count, seed, epoch):
    order = permute(np.arange(count), count, seed, epoch)
    assert sorted(order) == list(range(count))
    assert permute(np.array([count // 2]), count, seed, epoch) == order[count // 2]


def test_stored_runs_keep_their_order():
    assert permute(np.arange(10), 10, seed=0, epoch=0).tolist() == [2, 5, 8, 6, 0, 9, 7, 1, 3, 4]
    assert permute(np.arange(4), 100_003, seed=1234, epoch=7).tolist() == [45146, 19120, 25643, 79215]
    assert permute(np.array([0, 10**12]), 15 * 10**12, seed=1, epoch=0).tolist() == [11754668784463, 9214730403652]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_every_order_of_a_tiny_corpus_is_about_as_likely(count):
    orders = Counter(tuple(permute(np.arange(count), count, 0, epoch)) for epoch in range(480))
    expected = 480 / math.factorial(count)
    assert len(orders) == math.factorial(count)
    assert all(abs(seen - expected) < 4 * math.sqrt(expected) for seen in orders.values())


def test_neighbours_seeds_and_epochs_are_uncorrelated():
    indices = np.arange(20_000)
    orders = [permute(indices, len(indices), seed, epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0)]]
    correlations = np.corrcoef([indices, np.roll(orders[0], 1), *orders])
    assert np.abs(correlations - np.eye(5)).max() < 0.03


@pytest.mark.parametrize("index", [-1, 10])
def test_refuses_an_index_out_of_range(index):
    with pytest.raises(ValueError, match="range"):
        permute(np.array([index]), 10, 0, 0)
