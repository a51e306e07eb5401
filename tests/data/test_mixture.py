import pickle
import random
from fractions import Fraction

import numpy as np
import psutil
import pytest

from meshwright.data.sample.mixture import Interleaving, Mixture, whole_weights
from meshwright.data.sample.samples import Samples
from meshwright.errors import InputError


@pytest.fixture
def corpora(tmp_path, open_data):
    """10, 25 and 7 samples of 4 tokens. A token's thousands name its source."""
    for source, samples in enumerate((10, 25, 7)):
        np.save(tmp_path / f"{source}.npy", 1000 * source + np.arange(4 * samples + 1))
    return [open_data(tmp_path / f"{source}.npy") for source in range(3)]


def test_weights_are_taken_as_they_are_written():
    assert whole_weights([0.7, 0.2, 0.1]) == whole_weights([70, 20, 10]) == [7, 2, 1]
    assert whole_weights([1 / 3, 2 / 3]) == [1, 2]
    assert whole_weights([1e-20, 1]) == [1, 10**20]


@pytest.mark.parametrize("seed", range(12))
def test_proportions_are_exact_in_each_period_and_close_everywhere(seed):
    rng = random.Random(seed)
    weights = [rng.choice([1, 2, 3, 5, 8, 13, 21, 34, 55]) for _ in range(seed + 1)]
    interleaving, period, counts = Interleaving(weights), sum(weights), [0] * len(weights)
    for position in range(2 * period + 1):
        assert interleaving.counts(position) == counts
        errors = [abs(count - Fraction(position * w, period)) for count, w in zip(counts, weights, strict=True)]
        assert max(errors) < 2 if position % period else max(errors) == 0
        source, earlier = interleaving.locate(position)
        assert earlier == counts[source]
        counts[source] += 1


def test_the_order_never_changes_because_resumed_runs_depend_on_it():
    interleaving = Interleaving([5, 3, 2])
    assert [interleaving.locate(10**18 + position)[0] for position in range(10)] == [0, 1, 0, 2, 0, 1, 0, 2, 0, 1]


def test_each_source_keeps_the_order_that_it_has_alone(corpora):
    rows = Mixture(corpora, [0.5, 0.3, 0.2], 4, seed=3).read(range(100))
    for source, count in enumerate((50, 30, 20)):
        assert np.array_equal(rows[rows[:, 0] // 1000 == source], Samples(corpora[source], 4, 3).read(range(count)))


def test_any_part_can_be_read_alone_and_in_another_process(corpora):
    mixture = Mixture(corpora, [0.5, 0.3, 0.2], 4, seed=0)
    far = 10**15
    whole, copy = mixture.read(range(far, far + 60)), pickle.loads(pickle.dumps(mixture))
    assert np.array_equal(copy.read(range(far + 17, far + 40)), whole[17:40])
    assert np.bincount(whole[:, 0] // 1000).tolist() == [30, 18, 12]
    assert copy.read(range(0)).shape == (0, 5)


def test_the_order_of_the_list_and_the_scale_of_the_weights_leave_no_trace(corpora):
    one, other = Mixture(corpora, [0.4, 0.4, 0.2], 4, 0), Mixture(corpora[::-1], [1, 2, 2], 4, 0)
    assert (one.fingerprint, one.proportions) == (other.fingerprint, other.proportions)
    assert np.array_equal(one.read(range(50)), other.read(range(50)))
    assert one.counts(50) == other.counts(50)[::-1] == [20, 20, 10]


def test_one_source_is_no_different_from_itself(corpora):
    mixture = Mixture(corpora[:1], [0.3], 4, seed=2)
    assert (mixture.fingerprint, mixture.proportions, mixture.per_epoch) == (corpora[0].fingerprint, "1", 10)
    assert np.array_equal(mixture.read(range(35)), Samples(corpora[0], 4, 2).read(range(35)))


@pytest.mark.parametrize(("weights", "fewest"), [(None, 42), ([1, 1, 1], 21)])
def test_an_epoch_ends_where_the_first_sample_comes_again(corpora, weights, fewest):
    mixture = Mixture(corpora, weights, 4, seed=0)
    *epoch, following = mixture.read(range(mixture.per_epoch + 1))[:, 0].tolist()
    assert len(set(epoch)) == len(epoch) >= fewest
    assert following in epoch


def test_many_sources_share_one_limit_on_open_files(tmp_path, open_data):
    for source in range(200):
        np.save(tmp_path / f"{source}.npy", [source] * 3)
    mixture = Mixture([open_data(tmp_path / f"{source}.npy") for source in range(200)], None, 2, 0)
    before = psutil.Process().num_fds()
    assert sorted(mixture.read(range(200))[:, 0]) == list(range(200))
    assert psutil.Process().num_fds() - before <= 128


def test_refuses_the_same_tokens_twice(corpora):
    with pytest.raises(InputError, match="hold the same tokens"):
        Mixture([*corpora, corpora[0]], None, 4, 0)
