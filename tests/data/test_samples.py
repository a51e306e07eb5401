import numpy as np
import pytest
import xxhash

from meshwright.data.prepare import writer
from meshwright.data.sample.samples import Samples, digest
from meshwright.errors import DataChanged, InputError


@pytest.fixture
def counting(tmp_path, open_data):
    def make(tokens):
        np.save(tmp_path / "count.npy", np.arange(tokens, dtype=np.uint16))
        return open_data(tmp_path / "count.npy")

    return make


@pytest.mark.parametrize(("tokens", "per_epoch"), [(40, 9), (41, 10), (44, 10), (5, 1)])
def test_a_sample_overlaps_the_next_by_one_token(counting, tokens, per_epoch):
    samples = Samples(counting(tokens), seq_len=4, seed=0)
    assert samples.per_epoch == per_epoch
    rows = samples.read(range(25))
    assert rows.dtype == np.int64
    assert np.array_equal(rows, samples.ids(range(25))[:, None] * 4 + np.arange(5))


def test_each_epoch_and_seed_has_its_own_order_of_all_samples(counting):
    epochs = [row for seed in (0, 1) for row in Samples(counting(81), 4, seed).ids(range(60)).reshape(3, 20).tolist()]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 6


@pytest.mark.parametrize("step", [9, 10, 11, 15])
def test_a_resume_around_the_end_of_an_epoch_continues_the_stream(counting, step):
    corpus = counting(10 * 3 * 4 + 1)
    whole = Samples(corpus, 4, seed=5).read(range(90))
    assert np.array_equal(Samples(corpus, 4, seed=5).read(range(step * 3, 90)), whole[step * 3 :])


@pytest.mark.parametrize("dp", [4, 2, 3])
def test_the_shares_of_any_number_of_ranks_make_the_same_batch_and_digest(counting, dp):
    samples, share = Samples(counting(81), 4, seed=0), 12 // dp
    batch = samples.read(range(12, 24))
    shares = {first: samples.read(range(12 + first, 12 + first + share)) for first in range(0, 12, share)}
    assert np.array_equal(np.concatenate(list(shares.values())), batch)
    assert sum(digest(rows, first) for first, rows in shares.items()) % 2**64 == digest(batch, 0)


def test_the_digest_follows_the_values_and_order_of_rows():
    rows = np.arange(6).reshape(2, 3)
    assert digest(rows[:1], 7) == xxhash.xxh3_64_intdigest(rows[0].astype("<i8").tobytes(), seed=7)
    assert digest(rows.astype(np.uint16), 0) == digest(rows, 0) != digest(rows[::-1], 0)


def test_far_and_empty_ranges(counting):
    samples = Samples(counting(41), 4, seed=0)
    assert sorted(samples.ids(range(10**15, 10**15 + 10))) == list(range(10))
    assert samples.read(range(0)).shape == (0, 5)


def test_a_sample_may_span_several_shards(tmp_path, monkeypatch, open_data, stream):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 3)
    for letter in "abcdefgh":
        (tmp_path / f"{letter}.txt").write_text(letter * 2)
    corpus, tokens = open_data(tmp_path / "*.txt"), stream(tmp_path / "*.txt")
    samples = Samples(corpus, 7, seed=0)
    assert len(corpus.shards) == 8
    assert samples.read(range(3)).tolist() == [tokens[i * 7 : i * 7 + 8] for i in samples.ids(range(3))]


def test_refuses_a_corpus_without_one_sample(counting):
    with pytest.raises(InputError, match="seq_len=3 or less"):
        Samples(counting(4), 4, seed=0)


def test_notices_ids_that_were_overwritten_after_they_were_checked(counting, tmp_path):
    samples = Samples(counting(41), 4, seed=0)
    np.load(tmp_path / "count.npy", mmap_mode="r+")[7] = 41
    with pytest.raises(DataChanged, match="changed while in use"):
        samples.read(range(10))


def test_notices_a_file_that_was_replaced(counting):
    samples = Samples(counting(41), 4, seed=0)
    counting(30)
    with pytest.raises(DataChanged, match="changed while in use"):
        samples.read(range(1))
