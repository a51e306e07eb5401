"""Folders as tools leave them: the data is read, and the rest is listed."""

import json

import pytest

from meshwright.data.read.companions import select_data
from meshwright.data.read.formats import find_files
from meshwright.errors import InputError

MD5 = "0123456789abcdef" * 2
# The data, and what lies beside it.
LAYOUTS = {
    "hub": (
        "data/train-00000.parquet",
        "sheet.pdf README.md LICENSE dataset_infos.json set.py logo.png data/README.md",
    ),
    "hub of texts": ("a.txt deep/README.md", "README.md LICENSE.txt"),
    "code": ("a.py b.sh c.yaml setup.toml", "__pycache__/a.pyc"),
    "datasets' cache": ("json-train.arrow", f"dataset_info.json cache-{MD5[:16]}_00001_of_00004.arrow LICENSE"),
    "spark": ("part-00000 part-00001", "_SUCCESS _started_12 _temporary/0/part-00002"),
    "dask": ("part.0.parquet", "_metadata _common_metadata"),
    "megatron": (
        "web_text_document.bin web_text_document.idx",
        f"web.jsonl web_text_document/cache/GPTDataset_indices/{MD5}-GPTDataset-train-document_index.npy "
        f"index-cache/{MD5}.dsc index-cache/{MD5}_doc_idx.npy web_text_document_train_indexmap_9ns_8sl_1s_doc_idx.npy",
    ),
    "nemo": ("training.jsonl", "training.jsonl.idx.npy training.jsonl.idx.info"),
    "datatrove": (
        "0_shuffled.ds",
        "0_unshuffled.ds 0_shuffled.ds.index all.ds.metadata run/executor.json run/completions/00000",
    ),
    "dolma": ("part-0-00000.npy", "part-0-00000.csv.gz"),
    "dolma's text": ("documents/a.json.gz", "attributes/toxic/a.json.gz urls/v1.txt LICENSE-MIT nohup.out"),
    "hub's cache": ("snapshots/abc/a.parquet", "snapshots/abc/README.md refs/main blobs/123"),
    "texts and their statistics": ("notice-to-mariners.md license_plates.md", "corpus_stats.json"),
    "records of any name": ("about.json index.json", "README_zh.txt"),
    "a text and its script": ("input.txt", "prepare.py readme.md"),
    "arrays": ("tokens.npy", "offsets.npy tokens_lengths.npy"),
    "nanogpt": ("train.bin", "input.txt meta.pkl prepare.py readme.md"),
}


def select(root, names, pattern=""):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return select_data(find_files(str(root / pattern)))


def spelled(root, files):
    return sorted(str(file.relative_to(root)) for file in files)


@pytest.mark.parametrize("pattern", ["", "**/*"])
@pytest.mark.parametrize("tool", LAYOUTS)
def test_only_the_data_is_read_and_the_rest_is_listed(tmp_path, tool, pattern):
    data, others = LAYOUTS[tool]
    selection = select(tmp_path, f"{data} {others}", pattern)
    assert [spelled(tmp_path, files) for files in selection] == [sorted(data.split()), sorted(others.split())]
    [note] = selection.notes("set")
    assert not note.is_warning
    assert all(name in note.message for name in others.split())


def test_a_megatron_prefix_names_the_pair_and_not_the_folder_of_its_caches(tmp_path):
    selection = select(tmp_path, " ".join(LAYOUTS["megatron"]), "web_text_document")
    assert selection.data == [tmp_path / "web_text_document.idx"]


@pytest.mark.parametrize(("pattern", "read"), [("README.md", "README.md"), ("*.py", "set.py"), ("stats.json",) * 2])
def test_what_is_asked_for_alone_is_data(tmp_path, pattern, read):
    assert select(tmp_path, "README.md set.py stats.json a.jsonl", pattern) == ([tmp_path / read], [])


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        ("train.bin val.bin", "several splits, and all are read, val.bin too"),
        ("train/a.arrow test/a.arrow", "test/a.arrow too"),
        ("token_ids_part_0.npy labels_mask_part_0.npy", "loss masks in labels_mask_part_0.npy are not applied"),
        ("a.ds a.ds.loss", "loss masks"),
        ("a.parquet b.parquet.part", "download that has not finished"),
        ("data/a.parquet .cache/huggingface/download/data/b.incomplete", "download that has not finished"),
        ("test/latest.jsonl test/interval.jsonl", None),
    ],
)
def test_warns_of_what_may_not_be_meant(tmp_path, names, warning):
    warnings = [note.message for note in select(tmp_path, names).notes("set") if note.is_warning]
    assert [warning in message for message in warnings] == [True] * bool(warning)


def test_refuses_a_delta_table(tmp_path):
    with pytest.raises(InputError, match="Delta table"):
        select(tmp_path, "a.parquet _delta_log/0.json")


def test_a_saved_data_set_is_the_files_that_its_state_lists(tmp_path):
    state = {"_data_files": [{"filename": "data-0.arrow"}, {"filename": "data-1.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(state))
    with pytest.raises(InputError, match=r"lists data-1\.arrow, which is missing"):
        select(tmp_path, "dataset_info.json data-0.arrow mapped.arrow tmpab12cd34")
    assert spelled(tmp_path, select(tmp_path, "data-1.arrow").data) == ["data-0.arrow", "data-1.arrow"]
    (tmp_path / "state.json").write_text(json.dumps(state | {"_indices_data_files": [{"filename": "indices.arrow"}]}))
    with pytest.raises(InputError, match="uses only some rows"):
        select(tmp_path, "indices.arrow")


def test_code_stays_a_corpus_beside_a_few_records_and_stray_text_beside_many_is_warned_of(tmp_path):
    names = "a.py b.py c.py d.txt sample.jsonl"
    (tmp_path / "a.py").write_text("pass")
    selection = select(tmp_path, names)
    assert (len(selection.data), list(selection.notes("set"))) == (5, [])
    (tmp_path / "sample.jsonl").write_text('"more than the code"')
    assert [str(note).partition(":")[2] for note in select(tmp_path, names).notes("set")] == [
        " passed over 3 file(s) that are no data: a.py, b.py, c.py.",
        " set is mostly records, and its text is read too: d.txt. A glob leaves that out.",
    ]


def test_the_script_beside_the_hubs_card_is_no_data(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    with pytest.raises(InputError, match="holds no data"):
        select(tmp_path, "set.py")
    assert select(tmp_path, "a.txt").data == [tmp_path / "a.txt"]
