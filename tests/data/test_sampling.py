"""The check of a long corpus reads a bounded sample, and what that misses is caught in its batch."""

import json

import numpy as np
import pytest

from meshwright.data import corpus
from meshwright.data.prepare import headers, scan
from meshwright.data.prepare.destination import prepare_folder
from meshwright.data.read.shards import Shard
from meshwright.data.sample.samples import Samples
from meshwright.errors import InputError

IDS = np.random.default_rng(0).integers(1, 100, 1001)


@pytest.fixture
def sampled(monkeypatch):
    """The windows are the tokens from 0, 333, 666 and 999."""
    for name, value in {"WHOLE_TOKENS": 100, "WINDOWS": 4, "WINDOW_TOKENS": 2}.items():
        monkeypatch.setattr(scan, name, value)


def save(folder, *parts):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(parts):
        np.save(folder / f"{number:03d}.npy", part)
    return folder


def changed(position, value):
    return np.where(np.arange(len(IDS)) == position, value, IDS)


def test_the_tokens_read_do_not_grow_with_the_corpus(tmp_path, open_data, monkeypatch):
    """The fingerprint is in checkpoints, so its value must stay."""
    counts, read = [], Shard.read
    monkeypatch.setattr(Shard, "read", lambda shard, spans: counts.extend(map(len, spans)) or read(shard, spans))
    with (tmp_path / "huge.bin").open("wb") as file:
        file.write(IDS.astype("<u2").tobytes())
        file.truncate(2**40)
    opened = open_data(tmp_path / "huge.bin")
    assert (opened.tokens, sum(counts), opened.fingerprint) == (2**39, 2**22, "sd0d18eaf246de953b5b790fe50192b52")


def test_the_fingerprint_depends_on_the_length_and_the_windows_alone(tmp_path, open_data, sampled):
    whole = open_data(save(tmp_path / "whole", IDS)).fingerprint
    assert open_data(save(tmp_path / "parts", IDS[:334].astype("u1"), IDS[:0], IDS[334:])).fingerprint == whole
    for position in (0, 334, 1000):
        assert open_data(save(tmp_path / str(position), changed(position, 0))).fingerprint != whole
    zeros = [open_data(save(tmp_path / f"zeros-{count}", np.zeros(count, int))).fingerprint for count in (200, 201)]
    assert zeros[0] != zeros[1]


@pytest.mark.parametrize("bad", [100, -100])
def test_a_bad_id_is_named_at_the_start_or_in_its_batch(tmp_path, open_data, sampled, bad):
    with pytest.raises(InputError, match=rf"id {bad} at position 167 of .*001\.npy"):
        open_data(save(tmp_path / "seen", *np.split(changed(667, bad), [500]))).fitted(100, 10, 1)
    missed = open_data(save(tmp_path / "missed", *np.split(changed(555, bad), [500]))).fitted(100, 10, 1)
    samples = Samples(missed, 10, seed=0)
    position = samples.ids(range(100)).tolist().index(55)
    assert samples.read([each for each in range(100) if each != position]).max() == 99
    with pytest.raises(InputError, match=rf"id {bad} at position 55 of .*001\.npy.*overwrite that id"):
        samples.read([0, position])


def test_one_rank_reads_the_headers_of_many_files_until_one_changes(tmp_path, open_data, sampled, monkeypatch):
    monkeypatch.setattr(headers, "FEW_FILES", 2)
    first = open_data(folder := save(tmp_path / "set", *np.split(IDS, 7)))
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "open_shard", pytest.fail)
        patch.setattr(scan, "sample", pytest.fail)
        assert open_data(folder) == first
    assert open_data(save(folder, IDS[:3])).tokens == first.tokens - 140


def test_a_long_prepared_folder_is_checked_by_its_sample_and_wholly_by_prepare(tmp_path, open_data, sampled):
    (tmp_path / "a.txt").write_text("a" * 1000)
    words = [str(tmp_path / "a.txt")], "bytes", "text", (out := tmp_path / "out")
    manifest = prepare_folder(*words)
    assert open_data(out).fingerprint == manifest.sample == open_data(out / "*.npy").fingerprint
    tokens = np.load(shard := out / "tokens-000000.npy")
    tokens[5] = 0
    np.save(shard, tokens)
    open_data(out)
    with pytest.raises(InputError, match="do not match"):
        prepare_folder(*words)
    tokens[333] = 0
    np.save(shard, tokens)
    with pytest.raises(InputError, match="do not match"):
        open_data(out)
    (out / "manifest.json").write_text(json.dumps(manifest.model_dump(exclude={"sample"})))
    assert open_data(out).whole_fingerprint(None) == manifest.fingerprint
