"""Data in a real MinIO gives the tokens that the same files give on a disk."""

import gzip
import json
import shutil

import numpy as np
import pytest

from meshwright import InputError, RunConfig
from meshwright.data.corpus import open_corpus
from meshwright.data.prepare import headers, scan
from meshwright.data.prepare.destination import prepare_folder
from meshwright.data.read.formats import find_files
from meshwright.data.read.shards import ShardReader
from meshwright.data.tokenize.base import ByteTokenizer
from meshwright.errors import DataChanged
from tests.support.program import ROOT, save_tokens
from tests.support.store import relay_to


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root, ids = tmp_path_factory.mktemp("tree"), np.random.default_rng(0).integers(50, 250, 900)
    for folder in ("npy/deep", "npy/.hidden", "odd [1]", "bare", "text/sub", "year=2024"):
        (root / folder).mkdir(parents=True)
    for number, name in enumerate(("npy/b.npy", "npy/a-b.npy", "npy/deep/a.npy", "npy/.hidden/c.npy", "odd [1]/x.npy")):
        np.save(root / name, ids[number * 100 :][:100].astype(("<u2", ">i4", "u1")[number % 3]))
    (root / "npy/README.md").write_text("A card.")
    np.save(root / "year=2024/ids.npy", ids)
    ids.astype("<u2").tofile(root / "bare/train.bin")
    ids.astype("<u4").tofile(root / "wide.ds")
    (root / "wide.ds.metadata").write_text("gpt2|4\n900\n")
    shutil.copytree(ROOT / "tests/fixtures/megatron", root / "megatron", ignore=shutil.ignore_patterns("*.py*", "_*"))
    (root / "text/one.txt").write_text("Plain text. " * 20)
    (root / "text/sub/two.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "A record. " * 9}).encode()))
    prepare_folder([str(root / "text")], "bytes", "text", root / "prepared")
    return root


def all_tokens(corpus):
    ShardReader(corpus.shards).read_into([tokens := np.empty(corpus.tokens, np.int64)], [0])
    return tokens.tolist()


def test_every_kind_of_source_reads_as_on_a_disk(bucket, tree, tmp_path, monkeypatch):
    url = bucket.upload(tree, "data")
    sources = ["npy", "npy/", "npy/*.npy", "npy/**/*.npy", "*/deep", "npy/.hidden", "odd [1]", "odd [1]/*.npy"]
    sources += ["npy/[ab].npy", "bare", "wide.ds", "megatron/wide", "megatron/narrow*", "text", "text/one.txt"]
    for few_files in (64, 0, 0):
        monkeypatch.setattr(headers, "FEW_FILES", few_files)
        for source in (*sources, "prepared", "year=2024") if few_files else ("npy", "megatron/wide", "prepared"):
            here, there = (open_corpus(f"{top}/{source}", ByteTokenizer, tmp_path) for top in (tree, url))
            assert (all_tokens(there), there.fingerprint) == (all_tokens(here), here.fingerprint), source
            assert [note.message.replace(url, str(tree)) for note in there.notes] == [n.message for n in here.notes]
    for source in ("npy/*.bin", "np", "npy/b"):
        with pytest.raises(InputError, match="does not exist and matches no files"):
            find_files(f"{url}/{source}")
    prepared = prepare_folder([f"{url}/text"], "bytes", "text", tmp_path / "again")
    assert prepared.fingerprint == open_corpus(str(tree / "prepared"), ByteTokenizer, tmp_path).fingerprint


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("s3://b/year=2024", "s3://b/year=2024"),
        ("s3://b/web:0.7,gs://c/n=1:0.3", (("s3://b/web", 0.7), ("gs://c/n=1", 0.3))),
        ("s3://b:2, local=1", (("s3://b", 2.0), ("local", 1.0))),
        ("az://b/part-?.npy", "az://b/part-?.npy"),
    ],
)
def test_urls_in_a_mixture(given, read):
    config = RunConfig.load(None, f"data.train={given}")
    assert config.data.train == config.replace().data.train == read


def test_a_long_corpus_is_read_by_ranges_and_a_change_is_noticed(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "WHOLE_TOKENS", 10_000)
    monkeypatch.setattr(scan, "WINDOWS", 8)
    url = bucket.upload(path := save_tokens(tmp_path / "long.npy", 8_000_000), "long.npy")
    with relay_to(bucket.server) as relay:
        for name, value in relay.env.items():
            monkeypatch.setenv(name, value)
        [shard] = open_corpus(url, ByteTokenizer, tmp_path).shards
        assert shard.read([range(7_000_000, 7_000_100)])[0].tolist() == np.load(path)[7_000_000:][:100].tolist()
        assert relay.bytes_sent < path.stat().st_size / 100
        bucket.upload(path, "long.npy")
        shard.read([range(9)])
        bucket.put("long.npy", path.read_bytes()[:-1] + b"\1")
        with pytest.raises(DataChanged, match=f"{url} changed while in use"):
            shard.read([range(9)])
        bucket.client.delete_object(Bucket=bucket.name, Key="long.npy")
        with pytest.raises(DataChanged, match="was removed while in use"):
            shard.read([range(9)])
