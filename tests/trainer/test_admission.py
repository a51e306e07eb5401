"""What an attempt may do in a folder that holds a run, and what it needs from outside it."""

import errno
import io
import os
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import meshwright
from meshwright import InputError, RunConfig, RunError, retries
from meshwright.launch.training import train_on
from meshwright.runlog.folder import RunFolder
from meshwright.runlog.log_file import LogFile
from meshwright.runlog.status import read_status
from meshwright.trainer import exporting
from tests.support import mishaps
from tests.support.attempts import PoolLauncher, Run, numbers
from tests.support.mishaps import Before, failing
from tests.support.program import ROOT, read_lines, save_tokens
from tests.support.tiers import first_tier


@pytest.fixture
def source(model_folder, tmp_path):
    return shutil.copytree(model_folder("llama", num_hidden_layers=1, vocab_size=257), tmp_path / "source")


@pytest.fixture
def new_run(pool, source, tmp_path):
    usual = [f"model.source={source}", f"data.train={save_tokens(tmp_path / 'tokens.npy', 999)}", "data.seq_len=8"]
    usual += ["train.steps=6", "train.global_batch=4", "checkpoint.every=2"]
    return lambda *more, name="run": Run(pool, tmp_path / name, *usual, *more)


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("every", ["2", "never"])
def test_a_finished_run_is_left_alone_and_refuses_a_setting_that_it_could_not_use(new_run, every, capsys):
    run = new_run(f"checkpoint.every={every}").attempt()
    before = snapshot(run.path)
    run.attempt()
    assert "has finished, so nothing is done" in capsys.readouterr().err
    for setting in ("optimizer.final_lr_fraction=0.5", "model.dropout=0.1", "data.skip_steps=9", "train.seed=1"):
        with pytest.raises(InputError, match=setting.partition("=")[0]):
            run.attempt(setting)
    run.attempt("checkpoint.keep=7")
    assert "no effect (checkpoint.keep: 3 -> 7)" in capsys.readouterr().err
    assert snapshot(run.path) == before


@pytest.mark.parametrize(("old", "new"), [("lr = 0.0003", "lr = 0.01"), ("steps = 6", "steps = 9")])
def test_an_edit_of_a_finished_runs_own_settings_file_is_not_ignored(new_run, old, new):
    run = new_run("checkpoint.every=never").attempt()
    (file := run.path / "run.toml").write_text(file.read_text().replace(old, new))
    config = RunConfig.load(file)
    with pytest.raises(InputError, match=f"{old.replace(' =', ':')} -> "):
        train_on(PoolLauncher(run.pool, config), config)


@pytest.mark.parametrize("every", ["2", "never"])
def test_a_model_that_was_taken_away_is_made_again(new_run, tmp_path, every):
    run = new_run(f"checkpoint.every={every}").attempt()
    whole = numbers(run.path)
    (run.path / "model/model.safetensors").rename(tmp_path / "served.safetensors")
    assert numbers(run.attempt().path) == whole


def test_a_finished_run_goes_on_from_an_earlier_checkpoint_only_with_other_settings(new_run):
    run = new_run().attempt()
    shutil.rmtree(run.path / "checkpoints/step-00000006")
    assert len(run.attempt().events("start")) == 1
    assert numbers(run.attempt("data.skip_steps=5").path) == numbers(
        new_run("data.skip_steps=5", name="b").attempt().path
    )
    assert "checkpoint_missing" in [warning["kind"] for warning in read_status(RunFolder(run.path)).warnings]


def test_a_new_mode_or_a_hard_link_is_no_change_of_the_data(new_run, tmp_path):
    tokens = tmp_path / "tokens.npy"
    run = new_run().attempt(stop_at=3, plant=Before(1, os.chmod, tokens, 0o444))
    assert run.attempt(plant=Before(4, os.link, tokens, tmp_path / "backup")).events("failure") == []


@pytest.mark.parametrize("is_link", [False, True])
def test_a_users_files_in_the_model_survive_a_longer_run(new_run, tmp_path, is_link):
    run = new_run("optimizer.schedule=constant").attempt("train.steps=2")
    if is_link:
        (run.path / "model").symlink_to((run.path / "model").rename(tmp_path / "elsewhere"))
    (run.path / "model/evals").mkdir()
    for name in ("README.md", "evals/scores.json"):
        (run.path / "model" / name).write_text(name)
    assert numbers(run.attempt().path) == numbers(new_run("optimizer.schedule=constant", name="whole").attempt().path)
    assert all((run.path / "model" / name).read_text() == name for name in ("README.md", "evals/scores.json"))
    assert (run.path / "model").is_symlink() == is_link


def test_other_weights_are_refused_even_at_the_same_path_and_the_same_weights_may_move(new_run, source, tmp_path):
    run = new_run().attempt(stop_at=2)
    copy, weights = shutil.copytree(source, tmp_path / "copy"), load_file(source / "model.safetensors")
    weights["model.norm.weight"] += 1
    save_file(weights, source / "model.safetensors")
    with pytest.raises(InputError, match="would ignore the other weights"):
        run.attempt()
    with pytest.raises(InputError, match=r"would ignore model\.init=random"):
        run.attempt("model.init=random")
    assert run.attempt(f"model.source={copy}").column("step")[-1] == 6


@pytest.mark.parametrize("implementation", first_tier(["hand-tuned", "transformers"], every=2))
def test_a_resume_needs_neither_the_source_nor_the_tokenizer(new_run, source, tmp_path, implementation):
    (tmp_path / "text.txt").write_text("The mesh is woven from ranks. " * 40)
    shutil.copytree(next((ROOT / "tests/fixtures/checkpoint-v1/run/tokenizers").iterdir()), tmp_path / "words")
    more = [f"data.train={tmp_path}/text.txt", f"data.tokenizer={tmp_path}/words"]
    more += [f"model.implementation={implementation}"]
    whole, run = new_run(*more, name="whole").attempt(), new_run(*more).attempt(stop_at=3)
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "words")
    run.attempt()
    assert numbers(run.path) == numbers(whole.path)
    assert len({frozenset(path.name for path in (each.path / "model").iterdir()) for each in (run, whole)}) == 1


def test_another_runs_checkpoint_is_refused(new_run):
    run, other = new_run().attempt(stop_at=2), new_run("optimizer.lr=0.1", name="other").attempt(stop_at=4)
    shutil.copytree(other.path / "checkpoints/step-00000004", run.path / "checkpoints/step-00000004")
    with pytest.raises(InputError, match="step-00000004 was not saved by this run"):
        run.attempt()


@pytest.mark.parametrize("change", [mishaps.edit, mishaps.replace, os.remove])
def test_data_that_changes_under_a_run_stops_it_after_a_save(new_run, tmp_path, change):
    whole, run = new_run(name="whole").attempt(), new_run("checkpoint.every=100")
    with pytest.raises(RunError, match=r"tokens\.npy (changed|was removed) while in use\. Step [34] is saved"):
        run.attempt(plant=Before(3, change, tmp_path / "tokens.npy"))
    assert "tokens.npy" in run.events("failure")[0]
    save_tokens(tmp_path / "tokens.npy", 999)
    assert numbers(run.attempt().path) == numbers(whole.path)


def test_text_that_changes_is_noticed_although_its_tokens_are_in_the_cache(new_run, tmp_path):
    (text := tmp_path / "text.txt").write_text("Once upon a time. " * 50)
    with pytest.raises(RunError, match=r"text\.txt changed while in use"):
        new_run(f"data.train={text}").attempt(plant=Before(2, text.write_text, "The end."))


@pytest.mark.parametrize("name", ["tokens.npy", "manifest.json", "metrics.jsonl", "events.jsonl", ".meshwright.lock"])
def test_a_passing_storage_error_while_opening_is_retried_and_logged(new_run, name):
    run = new_run().attempt(stop_at=2)
    with failing(io, "open", 1, only=name), patch("builtins.open", lambda *args, **keys: io.open(*args, **keys)):  # noqa: UP020
        run.attempt()
    assert ["Stale file handle" in message for message in run.events("storage")] == [True]
    assert run.column("step") == [1, 2, 3, 4, 5, 6]


def test_a_lasting_storage_error_is_no_bad_input_and_reaches_the_events(new_run, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", (0, 0))
    run = new_run().attempt(stop_at=2)
    with failing(io, "open", -1, errno.EIO, "manifest.json"), pytest.raises(RunError, match="failed 3 times in a row"):
        run.attempt()
    last = read_lines(run.path / "events.jsonl")[-1]
    assert (last["kind"], last["step"], last["would_recur"]) == ("failure", 2, False)
    assert "manifest.json" in last["message"]
    assert run.attempt().events("checkpoint_damaged") == []
    assert all(isinstance(event["step"], int) for event in read_lines(run.path / "events.jsonl"))


def _no_room_for_metrics():
    return failing(LogFile, "_drain", -1, errno.ENOSPC, "metrics.jsonl")


def test_metrics_that_cannot_be_written_cost_no_checkpoint_and_are_named(new_run):
    run = new_run()
    with pytest.raises(RunError, match=r"No space left on device: .*metrics\.jsonl"):
        run.attempt(plant=_no_room_for_metrics)
    assert run.saved_steps() == [2, 4, 6]


@pytest.mark.parametrize("start", ["run.dir=https", "run.branch_from=hdfs", "data.cache_dir=s3"])
def test_a_url_that_cannot_be_used_is_no_folder(start):
    with pytest.raises(InputError, match="it is a URL"):
        RunConfig.load(None, f"{start}://bucket/run")


def test_an_export_that_is_cut_short_leaves_nothing_to_load(new_run, tmp_path):
    run, out, seen = new_run().attempt(), tmp_path / "out", []

    def interrupt(*_):
        seen.append(sorted(path.name for path in out.iterdir()))
        shutil.copytree(out, tmp_path / "as a kill leaves it")
        raise KeyboardInterrupt

    with patch.object(exporting, "write_description", interrupt), pytest.raises(KeyboardInterrupt):
        meshwright.export(run.path, out)
    assert (seen, out.exists()) == ([[".meshwright-partial"]], False)
    exported = meshwright.export(run.path, tmp_path / "as a kill leaves it").model_dir
    assert sorted(path.name for path in exported.iterdir()) == sorted(p.name for p in (run.path / "model").iterdir())


def test_the_checkpoint_of_an_export_is_not_pruned_under_it(new_run, tmp_path):
    run, write = new_run().attempt(), exporting.write_weights
    prune = partial(RunFolder(run.path).checkpoints.prune, keep=1)
    with patch.object(exporting, "write_weights", lambda *args: (prune(), write(*args))):
        meshwright.export(run.path, tmp_path / "out", step=2)
    assert run.saved_steps() == [2, 6]
    assert all(map(torch.Tensor.any, load_file(tmp_path / "out/model.safetensors").values()))
    prune()
    assert run.saved_steps() == [6]


def test_milestones_are_saved_and_outlast_their_setting(new_run):
    run = new_run("train.steps=14", "checkpoint.every=4", "checkpoint.keep=1")
    assert run.attempt("checkpoint.keep_every=3", stop_at=8).attempt().saved_steps() == [3, 6, 14]
