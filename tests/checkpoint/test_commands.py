"""`meshwright inspect` and `meshwright export`."""

import errno
import json
import os
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import meshwright
from meshwright.models.families import parse_config
from meshwright.spec.layout import Layout
from meshwright.spec.params import whole_box
from tests.checkpoint.saved import TINY, contents, flip, known_tensors, reseal, save, split_shard


@pytest.fixture
def out(run, tmp_path):
    """A place to export to, beside a run with two checkpoints."""
    save(run.checkpoints, 1)
    save(run.checkpoints, 2, Layout(dp=3))
    return tmp_path / "out"


def damage_weights(run, step):
    path = run.checkpoints.folder(step) / "rank-00001.safetensors"
    flip(path, 8 * (8 + len(split_shard(path)[0])))
    return path


def assert_holds_step(out, step, dtype=torch.float32):
    exported = load_file(out / "model.safetensors")
    expected = {name: values for (kind, name), values in known_tensors(TINY, step).items() if kind == "weight"}
    assert {name: tensor.dtype for name, tensor in exported.items()} == dict.fromkeys(expected, dtype)
    for name, values in expected.items():
        assert torch.equal(exported[name], torch.from_numpy(values).squeeze(1).to(dtype))
    assert f"torch.{json.loads((out / 'config.json').read_text())['torch_dtype']}" == str(dtype)


def test_inspect_lists_sound_checkpoints(run, out, cli):
    run.checkpoints.scratch(3, "unfinished").mkdir()
    first, second = cli("inspect", run.path).out.splitlines()
    assert first.startswith("step-00000001  ok")
    assert first.endswith("in 2 file(s), saved at tp=2 cp=1 pp=1 dp=1")
    assert second.endswith("in 3 file(s), saved at tp=1 cp=1 pp=1 dp=3")
    listed = json.loads(cli("inspect", run.path, "--json").out)["checkpoints"]
    assert [(one["step"], one["ok"], one["files"], one["error"]) for one in listed] == [
        (1, True, 2, None),
        (2, True, 3, None),
    ]
    assert listed[1]["bytes"] == sum(path.stat().st_size for path in run.checkpoints.folder(2).glob("*.safetensors"))


def test_inspect_names_the_damage_and_changes_nothing(run, out, cli):
    path = damage_weights(run, 1)
    before = contents(run.path)
    first, second = cli("inspect", run.path, status=3).out.splitlines()
    assert first.startswith(f"step-00000001  DAMAGED  {path}")
    assert second.startswith("step-00000002  ok")
    listed = json.loads(cli("inspect", run.path, "--json", status=3).out)["checkpoints"]
    assert [one["ok"] for one in listed] == [False, True]
    assert str(path) in listed[0]["error"]
    assert contents(run.path) == before


def test_a_checkpoint_under_another_steps_name_is_damaged(run, out, cli):
    run.checkpoints.folder(1).rename(run.checkpoints.folder(3))
    assert "holds step 1, not the step in its name" in cli("inspect", run.path, status=3).out
    assert cli("export", run.path, out).out.startswith("Exported step 2")


@pytest.mark.parametrize("name", ["", "absent", "file"])
def test_a_folder_that_is_no_run_is_bad_input(tmp_path, cli, name):
    (tmp_path / "file").touch()
    assert "not a run's folder" in cli("inspect", tmp_path / name, status=2).err
    assert "not a run's folder" in cli("export", tmp_path / name, tmp_path / "out", status=2).err


def test_a_run_without_checkpoints(run, tmp_path, cli):
    run.path.mkdir()
    run.settings.touch()
    assert "no checkpoint yet" in cli("inspect", run.path).out
    assert json.loads(cli("inspect", run.path, "--json").out) == {"checkpoints": []}
    assert "has no checkpoint" in cli("export", run.path, tmp_path / "out", status=2).err


@pytest.mark.parametrize(
    ("options", "step", "dtype"),
    [([], 2, torch.float32), (["--step", 1], 1, torch.float32), (["--precision", "bf16"], 2, torch.bfloat16)],
)
def test_export_takes_the_step_and_precision_asked_for(run, out, cli, options, step, dtype):
    assert cli("export", run.path, out, *options).out == f"Exported step {step} to {out}\n"
    assert_holds_step(out, step, dtype)


def test_export_falls_back_only_when_no_step_was_asked_for(run, out, cli):
    path = damage_weights(run, 2)
    assert str(path) in cli("export", run.path, out, "--step", 2, status=2).err
    assert "It has: 2, 1" in cli("export", run.path, out, "--step", 5, status=2).err
    assert not out.exists()
    assert cli("export", run.path, out).err.startswith(f"warning: {path}")
    assert_holds_step(out, 1)


def test_export_of_a_run_with_only_damaged_checkpoints_writes_nothing(run, out, cli):
    paths = [damage_weights(run, step) for step in (1, 2)]
    out.mkdir()
    message = cli("export", run.path, out, status=2).err
    assert all(str(path) in message for path in paths)
    assert list(out.iterdir()) == []


def test_export_overwrites_nothing(run, out, cli):
    out.mkdir()
    (out / "notes").write_bytes(b"mine")
    assert "is not empty" in cli("export", run.path, out, status=2).err
    assert "Cannot use" in cli("export", run.path, out / "notes", status=2).err
    assert contents(out) == {"notes": b"mine"}


def test_export_to_a_full_disk_leaves_no_half_model(run, out, cli, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("meshwright.trainer.exporting.write_description", no_space)
    assert "No space left" in cli("export", run.path, out, status=1).err
    assert not out.exists()


def test_export_warns_of_a_lost_tokenizer(run, out, cli):
    reseal(run.checkpoints.folder(2), lambda content: content["state"]["data"].update(tokenizer="abc"))
    assert "the export has no tokenizer" in cli("export", run.path, out).err
    assert_holds_step(out, 2)


def test_export_needs_less_memory_than_the_largest_tensor(run, tmp_path, monkeypatch):
    config = TINY | {"hidden_size": 1024, "vocab_size": 2**17, "tie_word_embeddings": True}
    shapes = parse_config(config, "test").shapes
    tensors = {("weight", name): np.broadcast_to(np.float32(1), whole_box(shapes[name]).shape) for name in shapes}
    save(run.checkpoints, 1, config=config, tensors=tensors)
    process, resident = psutil.Process(), []

    def pread(*arguments, real=os.pread):
        resident.append(process.memory_info().rss)
        return real(*arguments)

    monkeypatch.setattr(os, "pread", pread)
    meshwright.export(run.path, tmp_path / "out", precision="bf16")
    peak = max(resident) - resident[0]
    weights = 2 * (tmp_path / "out" / "model.safetensors").stat().st_size
    shutil.rmtree(tmp_path)
    print(f"\nexporting {weights / 2**20:.0f} MiB of weights took {peak / 2**20:.0f} MiB more resident memory")
    assert peak < 256 * 2**20 < weights / 2
