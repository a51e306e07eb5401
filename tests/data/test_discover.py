import os

import pytest

from meshwright.data.discover import find_text_files
from meshwright.errors import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def names(root, pattern=""):
    return [str(path.relative_to(root)) for path in find_text_files(str(root / pattern))]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_each_visible_file_once_in_a_stable_order(tmp_path, pattern):
    touch(tmp_path, "b.md", "a/z.TXT", "a.txt", "Z", ".DS_Store", ".git/config", "a/.swp")
    assert names(tmp_path, pattern) == ["Z", "a/z.TXT", "a.txt", "b.md"]


def test_a_path_that_exists_is_not_a_glob(tmp_path):
    touch(tmp_path, "a[1].txt", "a1.txt")
    assert names(tmp_path, "a[1].txt") == ["a[1].txt"]
    assert names(tmp_path, "a[12].txt") == ["a1.txt"]


def test_follows_links_and_survives_a_loop(tmp_path):
    touch(tmp_path, "data/a.txt", "other/b.txt")
    (tmp_path / "data/link").symlink_to(tmp_path / "other")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert names(tmp_path / "data") == ["a.txt", "link/b.txt"]


@pytest.mark.parametrize("name", ["x.jsonl", "x.JSON", "x.parquet", "x.txt.gz", "x.zst", "x.bin", "x.npy", "x.pdf"])
def test_refuses_other_formats_by_name(tmp_path, name):
    touch(tmp_path, "a.txt", name)
    with pytest.raises(InputError, match=f"{name} is not plain text"):
        names(tmp_path)
    assert names(tmp_path, "*.txt") == ["a.txt"]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("nowhere")])
def test_refuses_what_is_not_a_regular_file(tmp_path, make):
    make(tmp_path / "odd.txt")
    with pytest.raises(InputError, match=r"odd\.txt is a broken link, a pipe"):
        names(tmp_path)


@pytest.mark.parametrize(("pattern", "message"), [("", "holds no files"), ("*.txt", "matches no"), ("x", "not exist")])
def test_refuses_a_source_without_files(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        names(tmp_path, pattern)
