import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from meshwright.data.read import megatron
from meshwright.data.sample.samples import Samples
from meshwright.errors import InputError
from tests.fixtures.megatron.build import DOCUMENTS, WIDE

FIXTURE = Path(__file__).parents[1] / "fixtures" / "megatron"
NARROW_IDS, WIDE_IDS = ([id for document in held for part in document for id in part] for held in (DOCUMENTS, WIDE))


@pytest.fixture
def pair(tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(FIXTURE / f"narrow_text_document{suffix}", tmp_path / f"a{suffix}")
    return tmp_path / "a.bin", tmp_path / "a.idx"


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("narrow_text_document", NARROW_IDS),
        ("narrow_text_document.bin", NARROW_IDS),
        ("narrow_text_document.idx", NARROW_IDS),
        ("narrow*", NARROW_IDS),
        ("wide", WIDE_IDS),
        ("wide.merged", NARROW_IDS + WIDE_IDS),
        ("*.bin", NARROW_IDS + WIDE_IDS + NARROW_IDS + WIDE_IDS),
    ],
)
def test_reads_what_megatrons_builder_wrote(stream, monkeypatch, name, ids):
    monkeypatch.setattr(megatron, "CHUNK_SEQUENCES", 2)
    assert stream(FIXTURE / name) == ids


def test_a_folder_of_shards_is_one_stream_in_name_order(tmp_path, open_data):
    (folder := tmp_path / "shards").mkdir()
    np.save(folder / "a.npy", np.array([1, 2, 3], ">i8"))
    np.save(folder / "b.npy", np.array([], "u2"))
    for suffix in (".bin", ".idx"):
        shutil.copy(FIXTURE / f"wide{suffix}", folder / f"c{suffix.upper()}")
    np.save(tmp_path / "whole.npy", [1, 2, 3, *WIDE_IDS])
    corpus = open_data(folder)
    assert corpus.fingerprint == open_data(tmp_path / "whole.npy").fingerprint
    assert Samples(corpus, 6, seed=0).read(range(1)).tolist() == [[1, 2, 3, *WIDE_IDS]]
    with pytest.raises(InputError, match=r"id 128255 at position 0 of .*c\.BIN"):
        corpus.fitted(128_255, seq_len=2, global_batch=1)
    (folder / "README").touch()
    with pytest.raises(InputError, match=r"both token ids .*README.*'\*\*/\*\.npy'"):
        open_data(folder)


def put(place, form, value):
    return lambda raw: raw[:place] + struct.pack(form, value) + raw[place + struct.calcsize(form) :]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (0, lambda raw: raw[:-2], r"a\.bin has 98 bytes, and a\.idx lists 100"),
        (0, lambda raw: raw * 2, "has 200 bytes"),
        (0, None, r"Cannot read .*a\.bin"),
        (1, None, "has no a.idx"),
        (1, lambda raw: b"", "not a Megatron index"),
        (1, lambda raw: raw[:-1], "cut short"),
        (1, lambda raw: raw + bytes(5), "multimodal"),
        (1, put(9, "<Q", 2), "not a Megatron index of version 1"),
        (1, put(17, "B", 7), "no integer type"),
        (1, put(17, "B", 4), "lists 180"),
        (1, put(18, "<Q", 2**63), "cut short"),
        (1, put(34 + 4, "<i", 1), "sequence 2 does not follow"),
    ],
)
def test_refuses_a_broken_pair(pair, open_data, file, change, message):
    pair[file].write_bytes(change(pair[file].read_bytes())) if change else pair[file].unlink()
    with pytest.raises(InputError, match=message):
        open_data(pair[1 - file])
