import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from meshwright.data.corpus import open_corpus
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
    (folder / "notes").touch()
    with pytest.raises(InputError, match=r"both token ids .*notes.*'\*\*/\*\.npy'"):
        open_data(folder)


def put(place, form, value):
    return lambda raw: raw[:place] + struct.pack(form, value) + raw[place + struct.calcsize(form) :]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (0, lambda raw: raw[:-2], r"a\.bin has 98 bytes, and a\.idx lists 100"),
        (0, lambda raw: raw * 2, "has 200 bytes"),
        (0, None, r"Cannot read .*a\.bin"),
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


IDS = np.random.default_rng(0).integers(0, 50_257, 300)


def llm_c(magic, version, dtype, count=300):
    return np.pad([magic, version, count], (0, 253)).astype("<i4").tobytes() + IDS.astype(dtype).tobytes()


@pytest.fixture
def open_files(tmp_path):
    def write_and_open(files, dtype=None):
        (folder := tmp_path / "set").mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content.tobytes() if isinstance(content, np.ndarray) else content)
        return open_corpus(str(folder), pytest.fail, tmp_path / "cache", token_dtype=dtype).fitted(50_257, 4, 1)

    return write_and_open


@pytest.mark.parametrize(
    ("files", "dtype"),
    [
        ({"train.bin": IDS.astype("<u2")}, None),
        ({"part-0-00000.npy": IDS.astype("<u2")}, None),
        ({"part-0-00000.npy": IDS.astype("<u4")}, "uint32"),
        ({"a.bin": IDS[:99].astype("<i8"), "b.bin": b"", "c.bin": IDS[99:].astype("<i8")}, "int64"),
        ({"gpt2.bin": llm_c(20240520, 1, "<u2")}, "uint32"),
        ({"fork.bin": llm_c(20240520, 1, "<u4")}, None),
        ({"llama.bin": llm_c(20240801, 7, "<u4")}, None),
        ({"a_0000000000.bin": struct.pack("<7sQBQ", b"LITPKDS", 1, 4, 300) + IDS.astype("<i4").tobytes()}, None),
        ({"a.ds": IDS.astype("<u2")}, None),
        ({"a.ds": IDS.astype("<u2"), "a.ds.metadata": b"gpt2\n300\n300 T"}, "uint32"),
        ({"a.ds": IDS.astype("<u4"), "a.ds.metadata": b"a|b/c|4\n300\n300 T", "a.ds.index": bytes(8)}, None),
        ({"a.ds": IDS.astype("<u4"), "a.ds.metadata": b"Unknown Tokenizer|4|4\n300\n300 T"}, None),
    ],
)
def test_reads_the_files_of_other_trainers_in_place(open_files, tmp_path, files, dtype):
    corpus = open_files(files, dtype)
    assert Samples(corpus, 299, seed=0).read(range(1)).tolist() == [IDS.tolist()]
    assert {shard.path.parent for shard in corpus.shards} == {tmp_path / "set"}


@pytest.mark.parametrize(
    ("stored", "said", "message"),
    [
        ("<u4", None, "every second id.*token_dtype=uint32"),
        ("<u4", "uint16", "every second id.*token_dtype=uint32"),
        ("<i8", "uint32", "every second id.*token_dtype=int64"),
        ("<u2", "uint32", "outside the model's vocabulary.*read as uint32: check data.token_dtype"),
        ("<u4", "int64", "read as int64: check data.token_dtype"),
    ],
)
def test_a_wrong_type_is_caught_in_any_one_file(open_files, stored, said, message):
    with pytest.raises(InputError, match=rf"b\.bin.*{message}"):
        open_files({"a.bin": IDS.astype(said or "<u2"), "b.bin": IDS.astype(stored)}, said)


def test_a_small_vocabulary_is_not_taken_for_a_wrong_type(open_files):
    assert open_files({"dna.bin": (IDS % 5).astype("<u2")}).tokens == 300
    with pytest.raises(InputError, match="every second id"):
        open_files({"dna.bin": (IDS % 5).astype("<u4")})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": np.where(IDS % 3, IDS, -100).astype("<i4")}, "every second id"),
        ({"a.bin": bytes(7)}, "no whole number of uint16"),
        ({"a.bin": llm_c(20240520, 1, "<u2", count=301)}, "do not fit its 301 tokens"),
        ({"hellaswag_val.bin": llm_c(20240522, 1, "<u2")}, "holds no token stream"),
        ({"a.ds": IDS.astype("<u2"), "a.ds.metadata": b"gpt2|4\n300\n300 T"}, "do not fit its 300 tokens"),
        ({"a.ds": IDS.astype("<u2"), "a.ds.metadata": b"{}"}, "is not datatrove's"),
        ({"a.npy": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"a.bin": b"PK\x03\x04" + bytes(99)}, "is an archive"),
        ({"a.bin": gzip.compress(IDS.tobytes())}, "is compressed"),
        ({"chunk-0-0.bin": IDS.astype("<u2")}, "litdata"),
    ],
)
def test_refuses_what_is_no_stream_of_ids(open_files, files, message):
    with pytest.raises(InputError, match=message):
        open_files(files)
