import io
import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tokenizers

from meshwright.data.corpus import open_corpus
from meshwright.data.prepare import encode, preparing, progress, scan, writer
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.errors import InputError


@pytest.fixture
def texts(tmp_path):
    folder = tmp_path / "texts"
    folder.mkdir()
    for name, content in {"a.txt": "ab", "b.txt": "", "c.txt": "c"}.items():
        (folder / name).write_text(content)
    return folder


@pytest.fixture
def open_array(tmp_path):
    def make(values, dtype=None):
        np.save(tmp_path / "ids.npy", np.array(values, dtype))
        return open_corpus(str(tmp_path / "ids.npy"), pytest.fail, tmp_path / "cache")

    return make


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def test_each_file_is_one_document(texts, open_data, stream):
    corpus = open_data(texts)
    assert stream(texts) == [97, 98, 256, 256, 99, 256]
    assert (corpus.tokens, corpus.scan.highest.id, corpus.manifest.tokenizer_fingerprint) == (6, 256, "bytes")
    assert pickle.loads(pickle.dumps(corpus)) == corpus


def test_the_fingerprint_depends_on_the_values_alone(texts, open_data, open_array, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 4)
    sharded, values = open_data(texts), [97, 98, 256, 256, 99, 256]
    assert len(sharded.shards) == 2
    assert {open_array(values, dtype).fingerprint for dtype in ("<u2", ">i4", "u8")} == {sharded.fingerprint}
    assert open_array(values[::-1]).fingerprint != sharded.fingerprint


@pytest.mark.parametrize(("end_id", "dtype"), [(65535, np.uint16), (65536, np.uint32), (128255, np.uint32)])
def test_the_width_follows_the_vocabulary_with_its_added_tokens(tmp_path, open_data, end_id, dtype):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(end_id)}, unk_token="0"))
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (tmp_path / "a.txt").write_text(str(end_id - 1))
    stored = np.load(open_data(tmp_path / "a.txt", tmp_path).shards[0].path)
    assert (stored.tolist(), stored.dtype) == ([end_id - 1, end_id], dtype)


@pytest.mark.parametrize(("bad", "dtype"), [(100, "u1"), (-100, "i2"), (2**63, "u8")])
def test_names_an_id_outside_the_vocabulary(open_array, monkeypatch, bad, dtype):
    monkeypatch.setattr(scan, "CHUNK_TOKENS", 4)
    with pytest.raises(InputError, match=rf"id {bad} at position 9 of .*ids\.npy is outside .* 100 "):
        open_array([99] * 9 + [bad, 0, 0, 0, bad], dtype).fitted(100, seq_len=2, global_batch=2)


def test_the_remedies_for_too_little_data_work(open_array):
    corpus = open_array(range(33))
    with pytest.raises(InputError, match=r"41 tokens, or train\.global_batch=4 or less, or data\.seq_len=6 or less"):
        corpus.fitted(33, seq_len=8, global_batch=5)
    corpus.fitted(33, seq_len=8, global_batch=4)
    corpus.fitted(33, seq_len=6, global_batch=5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy_bytes(np.zeros(4)), "float64"),
        (npy_bytes(np.zeros((2, 2), int)), r"shape \(2, 2\)"),
        (npy_bytes(np.zeros(0, int)), "no tokens"),
        (npy_bytes(np.array([[1], None], object)), "not a complete"),
        (npy_bytes(np.arange(4))[:-1], "not a complete"),
        (npy_bytes(np.arange(4)) * 2, "more bytes"),
        (pickle.dumps([1, 2, 3]), "is an archive or a pickle"),
        (b"", "not a complete"),
    ],
    ids=["float", "2-D", "no tokens", "objects", "cut short", "saved twice", "pickle", "no bytes"],
)
def test_refuses_a_bad_npy(tmp_path, open_data, content, message):
    (tmp_path / "ids.NPY").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "ids.NPY")


def test_a_long_scan_is_remembered_until_the_file_changes(tmp_path, open_array, open_data, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_TOKENS", 4)
    first = open_array(range(10))
    with monkeypatch.context() as patch:
        patch.setattr(scan, "_scan", pytest.fail)
        assert open_data(tmp_path / "ids.npy") == first
    assert open_array(range(11)).scan.highest.id == 10


def test_only_text_needs_a_cache_that_can_be_written(tmp_path, texts, open_data, open_array, monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_TOKENS", 4)
    (tmp_path / "cache").touch()
    assert open_array(range(10)).scan.highest.id == 9
    with pytest.raises(InputError, match=r"Set data\.cache_dir"):
        open_data(texts)


def test_text_is_tokenized_again_only_for_other_files_or_another_tokenizer(
    texts, open_data, make_tokenizer, monkeypatch
):
    first = open_data(texts)
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "encode_files", pytest.fail)
        assert open_data(texts) == first
    assert open_data(texts, make_tokenizer()).fingerprint != first.fingerprint
    (texts / "b.txt").write_text("new")
    assert open_data(texts).tokens == first.tokens + 3


def test_a_damaged_cache_is_made_anew(texts, open_data):
    first = open_data(texts)
    shard = first.shards[0].path
    shard.write_bytes((whole := shard.read_bytes())[:-1] + b"\x07")
    assert (open_data(texts).fingerprint, shard.read_bytes()) == (first.fingerprint, whole)


def test_ranks_that_start_together_tokenize_once_and_import_no_torch(tmp_path, texts, open_data):
    script = """
import sys, time
from pathlib import Path
from meshwright.data import corpus
from meshwright.data.sample import samples
from meshwright.data.tokenize import base as tokenizer

class Slow(tokenizer.ByteTokenizer):
    def encode(self, pieces):
        print("tokenized")
        time.sleep(0.5)
        return super().encode(pieces)

print(corpus.open_corpus(sys.argv[1], Slow, Path(sys.argv[2])).fingerprint)
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, texts, tmp_path / "cache"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    lines = [line for rank in ranks for line in rank.communicate()[0].split()]
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert sorted(lines) == [open_data(texts).fingerprint] * 3 + ["tokenized"]


def test_memory_does_not_grow_with_a_file(tmp_path, open_data, monkeypatch):
    monkeypatch.setattr(encode, "BATCH_CHARS", 2**15)
    monkeypatch.setattr(scan, "CHUNK_TOKENS", 2**15)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    (tmp_path / "big.txt").write_text("some words " * 800_000)
    tracemalloc.start()
    try:
        assert open_data(tmp_path / "big.txt").tokens == 8_800_001
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_progress_shows_on_stderr_only_for_long_work(texts, open_data, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_S", float("inf"))
    open_data(texts / "a.txt")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_S", 0)
    open_data(texts)
    out, err = capsys.readouterr()
    assert not out
    assert "Tokenizing" in err


def test_the_default_cache(tmp_path, texts, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    corpus = open_corpus(str(texts), lambda: load_tokenizer("bytes"), None)
    assert corpus.shards[0].path.is_relative_to(tmp_path / "xdg/meshwright")


def test_refuses_an_empty_path_and_a_cache_inside_the_data(tmp_path, texts, open_data):
    with pytest.raises(InputError, match="is empty"):
        open_data("")
    with pytest.raises(InputError, match="lies inside"):
        open_data(tmp_path)


def test_a_prepared_folder_is_a_source(tmp_path, texts, open_data):
    original = open_data(texts)
    folder = shutil.copytree(original.shards[0].path.parent, tmp_path / "copy [1]")
    copy = open_corpus(str(folder), pytest.fail, tmp_path / "cache")
    assert (copy.fingerprint, copy.manifest.tokenizer_fingerprint) == (original.fingerprint, "bytes")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"shards": {"tokens-000000.npy": 6, "tokens-000001.npy": 5}}, r"000001\.npy is missing"),
        ({"shards": {"tokens-000000.npy": 7}}, "has 6 tokens, and manifest.json lists 7"),
        ({"shards": {}}, "lists none"),
        ({"shards": 3}, "manifest.json, shards"),
        ({"fingerprint": "0"}, "do not match"),
    ],
)
def test_refuses_a_prepared_folder_that_disagrees_with_its_manifest(texts, open_data, change, message):
    manifest = open_data(texts).shards[0].path.with_name("manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_data(manifest.parent)
