"""Runs whose folder, data and model are in a real MinIO, against the same runs on a disk."""

import json
import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

import meshwright
from meshwright import InputError, RunConfig, RunError
from meshwright.checkpoint.shard_file import ShardWriter
from meshwright.cli.app import app
from meshwright.models import export
from meshwright.runlog import object_log
from meshwright.runlog.folder import RunFolder
from meshwright.storage.files import place
from tests.support.attempts import Run, numbers
from tests.support.program import read_lines, save_tokens
from tests.support.store import KEY, SECRET, relay_to
from tests.support.tiers import first_tier

SIZES = ("data.seq_len=8", "train.steps=8", "train.global_batch=4", "layout.micro_batch=2", "checkpoint.every=2")


@contextmanager
def _environment(env, plant):
    # The pool's ranks began before the bucket did.
    with patch.dict(os.environ, env), plant() if plant else patch.dict({}):
        yield


class StoredRun(Run):
    def __init__(self, pool, bucket, key, *settings):
        super().__init__(pool, f"{bucket.url}/{key}", *settings)
        self.bucket, self.key = bucket, key

    def attempt(self, *changes, plant=None, **blows):
        return super().attempt(*changes, plant=partial(_environment, self.bucket.env, plant), **blows)

    def events(self, kind):
        lines = map(json.loads, self.bucket.get(f"{self.key}/events.jsonl").splitlines())
        return [line["message"] for line in lines if line["kind"] == kind]

    def saved_steps(self):
        return [int(key.split("/")[-2][5:]) for key in self.bucket.names(self.key) if key.endswith("/manifest.json")]


@pytest.fixture(scope="module")
def inputs(model_folder, tmp_path_factory):
    return model_folder("llama", num_hidden_layers=2), save_tokens(tmp_path_factory.mktemp("data") / "t.npy", 500)


@pytest.fixture(scope="module")
def on_disk(pool, inputs, tmp_path_factory):
    where = f"model.source={inputs[0]}", f"data.train={inputs[1]}"
    return Run(pool, tmp_path_factory.mktemp("run"), *where, *SIZES, "layout.dp=2").attempt()


@pytest.fixture
def new_run(pool, bucket, inputs):
    where = f"model.source={bucket.upload(inputs[0], 'model')}", f"data.train={bucket.upload(inputs[1], 't.npy')}"
    return lambda *more, key="runs/one": StoredRun(pool, bucket, key, *where, *SIZES, "layout.dp=2", *more)


def cli(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_a_run_in_a_store_resumes_equals_one_on_a_disk_and_opens_as_one(new_run, on_disk, bucket, tmp_path):
    run = new_run().attempt(stop_at=3).attempt(die_at=6).attempt()
    copy = bucket.download(run.key, tmp_path / "copy")
    assert numbers(copy) == numbers(on_disk.path)
    assert run.saved_steps() == [4, 6, 8]
    assert len(bucket.names("runs/one/checkpoints")) == 3 * 3
    assert cli("inspect", copy).count(" ok ") == 3
    assert not [key for key in bucket.names() if KEY.encode() in bucket.get(key) or SECRET.encode() in bucket.get(key)]
    before = {key: bucket.get(key) for key in bucket.names()}
    run.attempt()
    assert {key: bucket.get(key) for key in bucket.names()} == before


def test_the_commands_take_urls(new_run, on_disk, bucket, tmp_path):
    url, weights = new_run().attempt().path, (on_disk.path / "model/model.safetensors").read_bytes()
    status = json.loads(cli("status", url, "--json"))
    assert (status["state"], status["step"], status["last_save"]["step"]) == ("finished", 8, 8)
    assert [each["ok"] for each in json.loads(cli("inspect", url, "--json"))["checkpoints"]] == [True] * 3
    cli("plan", f"{url}/run.toml", "layout.micro_batch=1", "--cluster=dgx-h100", f"--report={bucket.url}/plan.html")
    assert b"All figures are predictions" in bucket.get("plan.html")
    assert cli("events", url).encode() == bucket.get("runs/one/events.jsonl")
    samples = [json.loads(cli("batch", each, 3, "--json"))["samples"] for each in (url, on_disk.path)]
    assert [sample["tokens"] for sample in samples[0]] == [sample["tokens"] for sample in samples[1]]
    assert cli("report", url) == f"{url}/report.html\n"
    assert b"<svg" in bucket.get("runs/one/report.html")
    cli("report", url, on_disk.path, "--out", tmp_path / "both.html")
    assert (tmp_path / "both.html").exists()
    cli("export", url, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights
    for name, source in (("from-store", url), ("from-disk", on_disk.path)):
        assert str(meshwright.export(source, f"{bucket.url}/{name}").model_dir) == f"{bucket.url}/{name}"
        assert bucket.get(f"{name}/model.safetensors") == weights
    with pytest.raises(InputError, match="is not empty"):
        meshwright.export(url, f"{bucket.url}/from-disk")
    for command in ("status", "inspect", "report", "events"):
        with pytest.raises(InputError, match="is not a run's folder"):
            cli(command, f"{bucket.url}/model")


@pytest.mark.parametrize("way", first_tier(["store to store", "disk to store", "store to disk"], every=3))
def test_a_branch_goes_either_way_with_its_frozen_weights(new_run, pool, bucket, tmp_path, way):
    def run_in(where, name):
        run = new_run("lora.rank=2", "data.tokenizer=bytes", key=name)
        if where == "disk":
            run.path, run.settings = tmp_path / name, (*run.settings, f"run.dir={tmp_path / name}")
        return run

    parent, branch = run_in(way.split()[0], "parent").attempt(), run_in(way.split()[-1], "branch")
    branch.attempt(f"run.branch_from={parent.path}", "run.branch_step=4")
    for name in ("model/model.safetensors", "adapter/adapter_model.safetensors", "model/tokenizer.json"):
        assert (place(branch.path) / name).read_bytes() == (place(parent.path) / name).read_bytes()


def test_a_damaged_checkpoint_is_set_aside_and_an_unfinished_one_removed(new_run, on_disk, bucket, tmp_path):
    run = new_run().attempt(stop_at=4)
    shard = bucket.names("runs/one/checkpoints/step-00000004/rank-00001")[0]
    bucket.put(shard, bucket.get(shard)[:-1] + b"?")
    bucket.put(unfinished := "runs/one/checkpoints/step-00000005/rank-00000-old.safetensors", b"half")
    assert cli("inspect", run.path, status=3).count("step-") == 3
    assert numbers(bucket.download(run.attempt().key, tmp_path)) == numbers(on_disk.path)
    assert "does not match its checksum" in run.events("checkpoint_damaged")[0]
    assert (shard in bucket.names(), unfinished in bucket.names()) == (True, False)
    bucket.put("runs/one/checkpoints/step-00000006/damaged-abc-manifest.json", b"")
    RunFolder(place(run.path)).checkpoints.prune(keep=1)
    assert bucket.names("runs/one/checkpoints/step-00000006") == []


def test_a_refused_read_is_no_damage(new_run, bucket):
    run = new_run("layout.dp=1").attempt(stop_at=4)
    with relay_to(bucket.server, fault=lambda method, path: 403 if "4/rank" in path else None) as relay:
        bucket.env = relay.env
        with pytest.raises(RunError, match="cannot be read: The store answered 403"):
            run.attempt()
    assert run.saved_steps() == [2, 4]


def test_an_object_is_no_folder(new_run, on_disk, bucket):
    with pytest.raises(InputError, match="cannot be used: Not a directory"):
        new_run(key="t.npy").attempt()
    with pytest.raises(InputError, match="is not empty"):
        meshwright.export(on_disk.path, f"{bucket.url}/t.npy")


def test_milestones_and_pins_outlast_pruning(new_run):
    run = new_run("checkpoint.keep=1", "checkpoint.keep_every=3").attempt(stop_at=4)
    with RunFolder(place(run.path)).checkpoints.pinned(4):
        assert run.attempt().saved_steps() == [3, 4, 6, 8]


def _another_manifest_comes_first():
    def write(writer, path, real=ShardWriter.write):
        if "00000008" in str(path):
            path.with_name("manifest.json").write_bytes(b"theirs")
        return real(writer, path)

    return patch.object(ShardWriter, "write", write)


def test_a_manifest_is_never_put_over_another(new_run, bucket):
    with pytest.raises(RunError, match=r"could not save a checkpoint.*412"):
        new_run("layout.dp=1").attempt(plant=_another_manifest_comes_first)
    assert bucket.get("runs/one/checkpoints/step-00000008/manifest.json") == b"theirs"


@pytest.mark.slow
def test_a_wrapped_model_keeps_what_it_carries_and_feeds_tensorboard(pool, bucket, inputs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from tests.support.mixtures import save_mixture

    settings = [*SIZES, f"data.train={inputs[1]}", "run.tensorboard=true", "run.profile_steps=2"]
    source = save_mixture("deepseek_v3", tmp_path / "source")
    there = StoredRun(pool, bucket, "run", f"model.source={bucket.upload(source, 'model')}", *settings)
    there.attempt(stop_at=4)
    place(f"{bucket.url}/model").remove(place(f"{bucket.url}/model").files())
    copy = bucket.download(there.attempt().key, tmp_path / "copy")
    here = Run(pool, tmp_path / "here", f"model.source={source}", *settings).attempt()
    assert numbers(copy) == numbers(here.path)
    assert any((copy / "carried").iterdir())
    assert json.loads((copy / "traces/step-2-rank-0.json").read_text())["traceEvents"]
    exported = meshwright.export(there.path, tmp_path / "out").model_dir
    assert (exported / "model.safetensors").read_bytes() == numbers(here.path)[1]
    curves = EventAccumulator(str(copy / "tensorboard")).Reload()
    assert [point.value for point in curves.Scalars("loss")] == pytest.approx(here.column("loss"))


def test_a_model_without_weights_is_random_and_one_with_unread_weights_is_refused(new_run, bucket, inputs):
    bucket.put("bare/config.json", (inputs[0] / "config.json").read_bytes())
    for number, source in enumerate((f"{bucket.url}/bare", f"{bucket.url}/bare/config.json")):
        run = new_run(f"model.source={source}", "train.steps=1", key=f"run-{number}").attempt()
        assert "random weights" in run.events("start")[0]
    bucket.put("bare/model.gguf", b"GGUF")
    with pytest.raises(InputError, match=r"safetensors"):
        new_run(f"model.source={bucket.url}/bare").attempt()
    with pytest.raises(InputError, match=r"model.source=s3://\w+/nothing is not a file, a folder"):
        new_run(f"model.source={bucket.url}/nothing").attempt()


@pytest.mark.parametrize("key", ["run.dir", "run.branch_from", "data.train", "data.tokenizer", "model.source"])
@pytest.mark.parametrize("url", [f"s3://{KEY}:{SECRET}/more@bucket/x", f"az://box/x?sv=1&sig={SECRET}"])
def test_credentials_in_a_setting_are_refused_and_not_shown(key, url, capfd):
    with pytest.raises(InputError, match=f"^{key}: A URL must not hold credentials") as caught:
        RunConfig.load(None, f"{key}=first", f"{key}={url}")
    with pytest.raises(InputError, match=r"^A URL must not hold credentials") as as_a_file:
        cli("plan", url, "another.toml")
    assert SECRET not in f"{caught.value} {as_a_file.value} {capfd.readouterr()}"


def test_a_log_spans_objects_is_cut_and_takes_two_writers(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(object_log, "PART_BYTES", 100)
    logs = [RunFolder(place(bucket.url)).metrics for _ in range(2)]
    for step in range(1, 31):
        (log := logs[step % 3 == 0]).append({"step": step})
        log.sync()
    assert len(bucket.names()) == 4
    assert [line["step"] for line in logs[0].records()] == list(range(1, 31))
    logs[0].cut(11)
    logs[0].append({"step": 12})
    assert [line["step"] for line, _ in logs[0].scan(12 * 8)] == [9, 10, 11, 12]
    (tmp_path / "joined").write_bytes(b"".join(map(bucket.get, bucket.names())))
    assert [line["step"] for line in read_lines(tmp_path / "joined")] == list(range(1, 13))


@contextmanager
def _small_files(notes):
    def write_tensors(path, *rest, real=export.write_tensors):
        with (notes / path.name).open("w") as file:
            file.write(str(os.getpid()))
        real(path, *rest)

    with patch.multiple(export, FILE_BYTES=6_000, _BAND_ELEMENTS=700, write_tensors=write_tensors):
        yield


@pytest.mark.parametrize(
    ("where", "settings"),
    [
        ("store", "layout.tp=2 layout.dp=2 layout.zero=3 train.precision=bf16"),
        ("disk", "layout.pp=2 layout.dp=2 layout.zero=0 lora.rank=2"),
    ],
)
def test_the_last_export_is_written_by_every_rank(new_run, bucket, tmp_path, where, settings):
    run, notes = new_run(*settings.split(), "train.steps=2"), tmp_path / "notes"
    folder = run.path if where == "store" else tmp_path / "runs/one"
    notes.mkdir()
    run.attempt(f"run.dir={folder}", plant=partial(_small_files, notes))
    model = bucket.download("runs/one/model", tmp_path / "copy") if where == "store" else folder / "model"
    assert len({path.read_text() for path in notes.glob("model-*")}) == 4
    index = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    expected = load_file(meshwright.export(folder, tmp_path / "alone").model_dir / "model.safetensors")
    assert index.keys() == expected.keys()
    assert all(load_file(model / file)[name].equal(expected[name]) for name, file in index.items())
