"""Each source goes on with unseen samples. A token is its own position, so the oracle is a set."""

import random

import numpy as np
import pytest

from meshwright.data.sample.mixture import Mixture
from meshwright.data.sample.samples import RAREST_UNSEEN
from meshwright.data.sample.state import DataState
from meshwright.data.sample.stream import Stream

MILLION = 10**6


@pytest.fixture
def corpora_of(tmp_path, open_data):
    def corpora(*sizes):
        for source, tokens in enumerate(sizes):
            np.save(tmp_path / f"{source}.npy", MILLION * source + np.arange(tokens))
        return [open_data(tmp_path / f"{source}.npy") for source in range(len(sizes))]

    return corpora


def resumed(stream, step, mixture, global_batch=1, skip_steps=()):
    """Through JSON, as a checkpoint does it."""
    old, position = stream.samples, stream.position_after(step)
    state = DataState(
        **{key: getattr(old, key) for key in ("fingerprint", "tokens", "seq_len", "proportions")},
        position=position,
        tokenizer=None,
        places=old.places_at(position),
        skipped=stream.skipped_by(step),
    )
    state = DataState.model_validate_json(state.model_dump_json())
    return Stream(mixture, global_batch, skip_steps).resumed(step, state, state.places)


def rows_of(stream, last_step):
    return stream.samples.read(range(stream.position, stream.position_after(last_step)))


@pytest.mark.parametrize("seed", range(30))
def test_no_token_comes_again_while_a_wholly_unseen_sample_is_left(corpora_of, seed):
    rng, sizes = random.Random(seed), (301, 150, 97)
    corpora, seen, stream, step = corpora_of(*sizes), [set() for _ in sizes], None, 0
    for _ in range(8):
        chosen, seq_len = rng.sample(corpora, rng.randint(1, 3)), rng.choice([2, 3, 4, 4, 4, 8])
        mixture = Mixture(chosen, [rng.randint(1, 4) for _ in chosen], seq_len, rng.choice([0, 0, 1]))
        stream = resumed(stream, step, mixture) if stream else Stream(mixture, 1)
        step += rng.randint(0, 40)
        for row in rows_of(stream, step):
            source, first = divmod(int(row[0]), MILLION)
            assert row.tolist() == list(range(row[0], row[0] + seq_len + 1))
            if seen[source] & set(range(first, first + seq_len)):
                starts = range(0, sizes[source] - seq_len, seq_len)
                assert all(seen[source] & set(range(start, start + seq_len)) for start in starts)
                seen[source].clear()
            seen[source] |= set(range(first, first + seq_len))


@pytest.mark.parametrize("seed", range(6))
def test_a_stop_after_a_change_changes_no_sample(corpora_of, seed):
    rng, corpora = random.Random(seed), corpora_of(20_001, 500)
    changed = resumed(Stream(Mixture(corpora, [9, 1], 4, 0), 1), 2000, mixture := Mixture(corpora, [7, 1], 2, 0))
    stream, step, rows = changed, 2000, []
    for stop in [*sorted(rng.sample(range(2000, 12_000), 3)), 12_000]:
        stream, step = resumed(stream, step, mixture), stop
        rows.append(rows_of(stream, stop))
    assert np.array_equal(np.concatenate(rows), rows_of(changed, 12_000))


@pytest.mark.parametrize(("drawn", "epoch"), [(40_000, 0), (120_000, 1)])
def test_a_longer_context_ends_the_epoch_when_unseen_samples_are_too_rare(corpora_of, drawn, epoch):
    corpora = corpora_of(400_001)
    assert ((1 - drawn / 200_000) ** 8 < 1 / RAREST_UNSEEN) == epoch
    stream = resumed(Stream(Mixture(corpora, None, 2, 0), 1), drawn, Mixture(corpora, None, 16, 0))
    assert stream.samples.sources[0].place_after(1).epoch == epoch


@pytest.mark.parametrize("seed", range(10))
def test_skipped_batches_are_the_only_ones_missing_across_resumes(corpora_of, seed):
    rng, mixture = random.Random(seed), Mixture(corpora_of(999), None, 2, 0)
    spans = [(first := rng.randint(1, 30), first + rng.randint(0, 4)) for _ in range(4)]
    skips, stream = [f"{first}-{last}" for first, last in spans], None
    wanted = [number for number in range(1, 99) if not any(first <= number <= last for first, last in spans)]
    for step, number in enumerate(wanted[:30], 1):
        stream = stream or Stream(mixture, 3, skips)
        stream = resumed(stream, step - 1, mixture, 3, skips) if rng.random() < 0.3 else stream
        assert (stream.batch_number(step), stream.positions(step)) == (number, range(3 * number - 3, 3 * number))
