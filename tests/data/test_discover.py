import os

import pytest

from meshwright.data.read.formats import find_files, format_of
from meshwright.errors import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def names(root, pattern=""):
    return [str(path.relative_to(root)) for path in find_files(str(root / pattern))]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_each_visible_file_once_in_a_stable_order(tmp_path, pattern):
    touch(tmp_path, "b.md", "a/z.TXT", "a.txt", "Z", ".DS_Store", ".git/config", "a/.swp")
    assert names(tmp_path, pattern) == ["Z", "a/z.TXT", "a.txt", "b.md"]


def test_a_path_that_exists_is_not_a_glob(tmp_path):
    touch(tmp_path, "a[1].txt", "a1.txt")
    assert names(tmp_path, "a[1].txt") == ["a[1].txt"]
    assert names(tmp_path, "a[12].txt") == ["a1.txt"]
    touch(tmp_path, "b[1]/x.txt", "b1/y.txt")
    assert names(tmp_path, "b[1]/*.txt") == ["b[1]/x.txt"]


def test_follows_links_and_survives_a_loop(tmp_path):
    touch(tmp_path, "data/a.txt", "other/b.txt")
    (tmp_path / "data/link").symlink_to(tmp_path / "other")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert names(tmp_path / "data") == ["a.txt", "link/b.txt"]


@pytest.mark.parametrize("name", ["x.XLSX", "x.mds.zstd", "x.tar.zst", "x.jsonl.xz", "x.npy.gz", "x.npz", "x.pdf"])
def test_refuses_other_formats_by_name(tmp_path, name):
    with pytest.raises(InputError, match=name):
        format_of(tmp_path / name)


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("nowhere")])
def test_refuses_what_is_not_a_regular_file(tmp_path, make):
    make(tmp_path / "odd.txt")
    with pytest.raises(InputError, match=r"odd\.txt is a broken link, a pipe"):
        names(tmp_path)


@pytest.mark.parametrize(("pattern", "message"), [("", "holds no files"), ("*.txt", "matches no"), ("x", "not exist")])
def test_refuses_a_source_without_files(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        names(tmp_path, pattern)


@pytest.mark.timeout(20)
def test_a_recursive_glob_enters_each_folder_once(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("a.txt", "inner/b.txt"):
        (tmp_path / name).touch()
    for name in ("up", "back"):
        (tmp_path / "inner" / name).symlink_to(tmp_path)
    assert find_files(f"{tmp_path}/**/*.txt") == [tmp_path / "a.txt", tmp_path / "inner/b.txt"]


def test_a_tilde_that_names_no_home_is_part_of_the_name():
    with pytest.raises(InputError, match=r"~no-such-user/a\.txt does not exist"):
        find_files("~no-such-user/a.txt")
