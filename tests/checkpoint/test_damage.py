"""Whatever is wrong with a checkpoint, both loading and `inspect` say so, and name the file."""

import copy
import itertools
import json
import os
import random
import shutil
import tracemalloc
from contextlib import suppress

import pytest

from meshwright.checkpoint.manifest import KINDS, NAME, DamagedCheckpoint, seal
from meshwright.checkpoint.reader import Checkpoint
from meshwright.errors import InputError
from meshwright.models.families import parse_config
from meshwright.spec.layout import Layout
from meshwright.trainer.exporting import export_checkpoint
from meshwright.trainer.inspection import inspect_checkpoints
from tests.checkpoint.saved import TINY, boxes_of, flip, manifest_of, reseal, reseal_header, save, split_shard

LAYOUT = Layout(tp=2, dp=2)
SHARDS = [f"rank-{rank:05d}.safetensors" for rank in range(LAYOUT.devices)]
WRONG_VALUES = [None, -1, 2**62, 1e400, "..", "\ud800", [], [[]], {}]
ABSENT = object()


@pytest.fixture
def folder(run):
    save(run.checkpoints, 1, LAYOUT)
    load(run.checkpoints.folder(1))
    return run.checkpoints.folder(1)


def load(folder, layout=Layout(dp=3)):  # noqa: B008
    """What the ranks of a resumed run read between them."""
    checkpoint = Checkpoint(folder)
    for rank in range(layout.devices):
        checkpoint.check_headers(rank, layout.devices)
        for kind, (name, box) in itertools.product(KINDS, boxes_of(checkpoint.model, layout, rank, saving=False)):
            checkpoint.read(kind, name, box)


def assert_caught(run, message):
    with pytest.raises(DamagedCheckpoint, match=message):
        load(run.checkpoints.folder(1))
    found = inspect_checkpoints(run)[0]
    assert (found.ok, found.damaged) == (False, True)
    with pytest.raises(DamagedCheckpoint, match=message):
        Checkpoint(run.checkpoints.folder(1)).verify()


def places(value, path=()):
    """The path to every value in a JSON document. Of many alike, only the first."""
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        alike = path[-1:] in (("files",), ("groups",), ("buckets",), ("slices",), ("shapes",))
        for key in keys[: 1 if alike else None]:
            yield (*path, key)
            yield from places(value[key], (*path, key))


def changed(document, path, value):
    parent = document = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    if value is ABSENT:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return document


@pytest.mark.parametrize("region", ["length", "header", "data", "manifest"])
def test_100_of_100_flipped_bits_are_caught(run, folder, region):
    choose = random.Random(region)
    for _ in range(100):
        path = folder / (NAME if region == "manifest" else choose.choice(SHARDS))
        start, stop = 0, path.stat().st_size
        if region != "manifest":
            data = 8 + len(split_shard(path)[0])
            start, stop = {"length": (0, 8), "header": (8, data), "data": (data, stop)}[region]
        flip(path, bit := choose.randrange(8 * start, 8 * stop))
        assert_caught(run, path.name)
        flip(path, bit)
    assert inspect_checkpoints(run)[0].ok


@pytest.mark.parametrize("name", [*SHARDS, NAME])
def test_a_truncated_extended_or_missing_file_is_caught(run, folder, name):
    path = folder / name
    whole = path.read_bytes()
    for size in (0, 7, 8, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert_caught(run, name)
    path.write_bytes(whole + b" ")
    assert_caught(run, name)
    path.unlink()
    assert_caught(run, name)
    path.mkdir()
    assert_caught(run, name)


def test_a_missing_shard_that_held_nothing_is_caught(run):
    save(run.checkpoints, 1, Layout(dp=16))
    path = run.checkpoints.folder(1) / "rank-00015.safetensors"
    assert split_shard(path)[1] == b""
    path.unlink()
    assert_caught(run, path.name)


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(SHARDS, 2)))
def test_swapped_shards_are_caught(run, folder, first, second):
    one, other = (folder / first).read_bytes(), (folder / second).read_bytes()
    (folder / first).write_bytes(other)
    (folder / second).write_bytes(one)
    assert_caught(run, f"{first}|{second}")


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_from_another_step_is_caught(run, folder, name):
    save(run.checkpoints, 2, LAYOUT)
    shutil.copy(run.checkpoints.folder(2) / name, folder)
    assert_caught(run, f"{name}: the header does not match")


@pytest.mark.parametrize("name", ["../{}", "{outside}/{}", "sub/../../{}", "..\\{}", "\0{}", "..", ""])
def test_a_manifest_that_points_outside_its_folder_is_refused(run, folder, name):
    # The shard that it points to is there and is sound.
    shutil.copy(folder / SHARDS[0], folder.parent)
    (folder / "sub").mkdir()
    reseal(folder, lambda content: content["files"][0].update(name=name.format(SHARDS[0], outside=folder.parent)))
    assert_caught(run, "points outside")


def test_a_tokenizer_outside_the_run_is_refused(run, folder):
    reseal(folder, lambda content: content["state"]["data"].update(tokenizer="../.."))
    assert_caught(run, "state.data.tokenizer")


def test_a_newer_version_is_refused_and_is_not_taken_for_damage(run, folder, tmp_path, cli):
    save(run.checkpoints, 2)
    reseal(run.checkpoints.folder(2), lambda content: content.update(version=5, groups="something new"))
    with pytest.raises(InputError, match="version 5, newer than 4") as refusal:
        load(run.checkpoints.folder(2))
    assert not isinstance(refusal.value, DamagedCheckpoint)
    assert "step-00000002  UNSUPPORTED" in cli("inspect", run.path, status=3).out
    assert "Upgrade Meshwright" in cli("export", run.path, tmp_path / "out", status=2).err


def test_a_manifest_that_lacks_anything_is_refused(run, folder):
    whole = manifest_of(folder)
    optional = (("state", "config"), ("state", "settings"))
    needed = [path for path in places(whole) if len(path) == 2 or path[:2] not in optional]
    for key in ("proportions", "document_mask", "end_id", "skipped", "aliases", "reads_cards"):  # These may be absent.
        needed.remove(("state", "data", key))
    needed = [
        path for path in needed if path not in (("state", "origin"), ("state", "loss"), ("state", "routing_bias"))
    ]
    needed += [("state", "settings", section) for section in ("model", "data", "train", "optimizer", "layout")]
    assert {("version",), ("kinds", 1), ("state", "data", "position"), ("state", "random", "seed")} < set(needed)
    for path in needed:
        (folder / NAME).write_bytes(seal(changed(whole, path, ABSENT)))
        assert_caught(run, NAME)


def test_a_listed_file_or_a_tile_cannot_stand_in_for_another(run, folder):
    header = split_shard(folder / SHARDS[0])[0]
    # As many elements as before, but one row twice and one not at all.
    reseal_header(folder, header.replace(b"embed_tokens.weight:weight@0,0", b"embed_tokens.weight:weight@1,0"))
    assert_caught(run, "each element of the weight of model.embed_tokens.weight once")
    reseal(folder, lambda content: content["files"].append(content["files"][0]))
    assert_caught(run, "listed twice")


@pytest.mark.slow
def test_no_malformed_manifest_gives_a_traceback(run, folder, tmp_path):
    whole = manifest_of(folder)
    # These settings are only ever shown.
    whole["state"]["settings"] |= {"run": {}, "checkpoint": {}, "optimizer": {"schedule": "cosine"}}
    refused = 0
    for path, value in itertools.product(list(places(whole)), WRONG_VALUES):
        (folder / NAME).write_bytes(seal(changed(whole, path, value)))
        refused += not inspect_checkpoints(run)[0].ok
        with suppress(InputError):
            export_checkpoint(run, tmp_path / "out", None, None)
            shutil.rmtree(tmp_path / "out")
    assert refused > 500


def test_every_malformed_header_is_refused(run, folder):
    whole = json.loads(split_shard(folder / SHARDS[0])[0])
    tile = list(whole)[1]
    paths = [path for path in places(whole) if path[0] in ("__metadata__", tile) and path[-1] != "format"]
    headers = [changed(whole, path, value) for path in paths for value in (*WRONG_VALUES, ABSENT)]
    headers += [changed(whole, (tile, "shape"), [2**31, 2**31]), changed(whole, (tile, "dtype"), "I32"), [], 7]
    texts = [json.dumps(header).encode() for header in headers]
    texts += [b"", b"\xff", b"[" * 10**5, json.dumps(whole).replace("@", "#", 1).encode()]
    for text in texts:
        reseal_header(folder, text)
        assert_caught(run, f"{SHARDS[0]}: the header does not describe")


def claim_a_huge_model(folder):
    config = TINY | {"hidden_size": 2**30}
    shapes = parse_config(config, "test").shapes
    reseal(folder, lambda content: content.update(shapes=shapes, state=content["state"] | {"config": config}))


def claim_a_huge_header(folder):
    with (folder / SHARDS[0]).open("r+b") as file:
        file.write((2**29).to_bytes(8, "little"))
    os.truncate(folder / SHARDS[0], 2**30)
    reseal(folder, lambda content: content["files"][0].update(size=2**30))


@pytest.mark.parametrize("claim", [claim_a_huge_model, claim_a_huge_header])
def test_a_false_size_allocates_nothing(run, folder, claim):
    claim(folder)
    tracemalloc.start()
    try:
        assert inspect_checkpoints(run)[0].damaged
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
