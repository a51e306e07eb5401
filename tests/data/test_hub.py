"""hf://datasets/..., through the real client and a hub on loopback."""

import pytest

from meshwright import RunConfig
from meshwright.config.files import absolute
from meshwright.errors import InputError
from tests.data.test_token_files import FIXTURE, WIDE_IDS
from tests.support.hub import mock_hub

FILES = {"README.md": b"card", "a.txt": b"a", "data/b.txt": b"b", "data/old/c.txt": b"c", "data/d.jsonl": b'"d"'}
PAIR = {f"wide{suffix}": (FIXTURE / f"wide{suffix}").read_bytes() for suffix in (".bin", ".idx")}


@pytest.fixture
def downloaded(tmp_path):
    sets = {("me/set", "main"): FILES, ("me/set", "v1"): {"a.txt": b"z"}, ("me/ids", "main"): PAIR}
    with mock_hub(tmp_path / "hub", sets) as paths:
        yield paths


@pytest.mark.parametrize(
    ("rest", "texts", "fetched"),
    [
        ("", "abdc", 5),
        ("/data/", "bdc", 3),
        ("/*.txt", "a", 1),
        ("/d?t*", "bdc", 3),
        ("/**/*.txt", "abc", 3),
        ("@v1/a.txt", "z", 1),
    ],
)
def test_only_the_matching_files_are_downloaded_and_only_once(downloaded, stream, rest, texts, fetched):
    for _ in range(2):
        assert stream(f"hf://datasets/me/set{rest}") == [id for text in texts for id in (ord(text), 256)]
    assert len(downloaded) == fetched


@pytest.mark.parametrize("name", ["wide", "*.bin", "wide.idx"])
def test_a_pair_comes_whole(downloaded, stream, name):
    assert stream(f"hf://datasets/me/ids/{name}") == WIDE_IDS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://me/set", "names no data set"),
        ("hf://datasets/me/set/../..", "names no data set"),
        ("hf://datasets/me/other", "did not serve hf://datasets/me/other"),
        ("hf://datasets/me/set/*.csv", r"^hf://datasets/me/set/\*\.csv matches no file"),
    ],
)
def test_refusals(downloaded, open_data, source, message):
    with pytest.raises(InputError, match=message):
        open_data(source)


def test_the_name_survives_the_settings():
    (first, second) = RunConfig.load(None, "data.train=hf://datasets/a/b@v1/*.gz:3,hf://datasets/c/d:1").data.train
    assert (absolute(first.path), first.weight, second.path) == ("hf://datasets/a/b@v1/*.gz", 3, "hf://datasets/c/d")
