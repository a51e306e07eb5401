"""Runs that go on with other data, another model or from another run, judged by the tokens that reach the model."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from meshwright import InputError
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.replay import replay_batch
from meshwright.trainer.step import Trainer
from tests.checkpoint.saved import contents, flip
from tests.support.attempts import Run, numbers
from tests.support.oracle import load_model, summed_loss
from tests.support.program import read_lines
from tests.support.released import copy_released

# No token occurs twice.
SOURCES = {"web": range(481), "code": range(500, 741), "books": range(800, 881)}


@pytest.fixture
def new_run(pool, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tokens in SOURCES.items():
        np.save(f"{name}.npy", np.array(tokens))
    usual = [f"model.source={model_folder('llama', num_hidden_layers=2, vocab_size=900)}", "data.train=web.npy"]
    usual += ["data.seq_len=4", "train.global_batch=4", "train.steps=12", "checkpoint.every=4", "model.dropout=0.1"]
    return lambda name, *more: Run(pool, tmp_path / name, *usual, *more)


@contextmanager
def _recording(path):
    real = Trainer.step

    def step(trainer, batch):
        with path.open("a") as file:
            for micro in batch.micro_batches * (trainer._mesh.tp.index == 0):
                for row, tokens in zip(micro.rows, micro.tokens.view(-1, micro.seq_len).tolist(), strict=True):
                    print(json.dumps([batch.step, row, tokens]), file=file, flush=True)
        return real(trainer, batch)

    with patch.object(Trainer, "step", step):
        yield


@pytest.mark.slow
def test_three_changes_of_mixture_and_of_layout_repeat_no_sample_and_batch_shows_each(new_run, tmp_path):
    run, record = new_run("run", "train.steps=40", "data.allow_change=true"), partial(_recording, tmp_path / "seen")
    run.attempt("data.train=web.npy:2,code.npy:1,books.npy:1", stop_at=7, plant=record)
    run.attempt("data.train=web.npy:1,code.npy:3,books.npy:1", "layout.dp=2", stop_at=13, plant=record)
    run.attempt("data.train=web.npy", "layout.tp=2", stop_at=16, plant=record)
    run.attempt("data.train=books.npy:1,code.npy:1,web.npy:1", "layout.dp=4", "layout.zero=3", plant=record)
    seen = sorted(read_lines(tmp_path / "seen"))
    assert (len(seen), len(run.events("data_changed"))) == (160, 3)
    for tokens in SOURCES.values():
        firsts, epoch = [row[0] for *_, row in seen if row[0] in tokens], len(tokens) // 4
        for start in range(0, len(firsts), epoch):
            assert len(set(firsts[start : start + epoch])) == len(firsts[start : start + epoch])
    assert any("epoch 2 of books.npy" in message for message in run.events("epoch"))
    shown = [sample for step in range(1, 41) for sample in replay_batch(RunFolder(run.path), step).samples]
    assert [sample.tokens[:-1] for sample in shown] == [row for *_, row in seen]
    assert all(SOURCES[each.source.split("/")[-1][:-4]][each.position] == each.tokens[0] for each in shown)


def test_a_branch_is_its_parent_going_on_and_needs_nothing_more_of_it(new_run):
    parent = new_run("parent").attempt()
    before, whole = contents(parent.path), numbers(parent.path)
    branch = new_run("branch", "run.branch_from=parent", "run.branch_step=4").attempt(stop_at=6)
    assert contents(parent.path) == before
    assert new_run("newest", "run.branch_from=parent", "train.steps=13").attempt().column("step") == [13]
    shutil.rmtree(parent.path)
    assert numbers(branch.attempt().path) == (whole[0][4:], whole[1])
    assert "branch_step = 4" in (branch.path / "run.toml").read_text()
    assert len(branch.events("branch")) == 1


def test_what_cannot_be_a_branch_is_refused_and_leaves_no_folder(new_run, model_folder):
    parent, branch = new_run("parent").attempt(), new_run("branch", "run.branch_from=parent", "run.branch_step=8")
    refused = {
        "run.branch_step=5": "no checkpoint of step 5. It has: 12, 8, 4",
        "run.branch_from=nowhere": "is not a run's folder",
        "train.steps=6": "already past train.steps=6",
        "data.skip_steps=8-9": "has already trained on the batch of that number",
        "train.steps=8": "would have no step to train",
        f"model.source={model_folder('llama', vocab_size=900)}": "holds another model",
    }
    for change, message in refused.items():
        with pytest.raises(InputError, match=message):
            branch.attempt(change)
    assert not branch.path.exists()
    with pytest.raises(InputError, match="already holds a run, from the beginning"):
        parent.attempt("run.branch_from=parent")
    with pytest.raises(InputError, match="already holds a run, from step 8"):
        branch.attempt(stop_at=9).attempt("run.branch_step=4")


def test_a_branch_from_a_damaged_checkpoint_can_take_another(new_run):
    parent, branch = new_run("parent").attempt(), new_run("branch", "run.branch_from=parent")
    flip(parent.path / "checkpoints/step-00000008/rank-00000.safetensors", -9)
    with pytest.raises(InputError, match="damaged"):
        branch.attempt("run.branch_step=8")
    assert branch.attempt("run.branch_step=4").column("loss") == parent.column("loss")[4:]
    for name in ("events.jsonl", "metrics.jsonl"):
        (branch.path / name).unlink()
    shutil.rmtree(branch.path / "model")
    with pytest.raises(InputError, match="already holds a run"):
        branch.attempt("run.branch_step=8")
    assert branch.saved_steps() == [4, 8, 12]


def test_skipped_batches_are_passed_over_and_the_later_ones_move_up(new_run):
    digests = new_run("parent", "train.steps=15").attempt().column("batch_digest")
    run = new_run("run", "data.skip_steps=3,7-8").attempt(stop_at=2).attempt(die_at=7).attempt()
    assert run.column("batch_digest") == digests[:2] + digests[3:6] + digests[8:]
    assert replay_batch(RunFolder(run.path), 6).batch_number == 9
    assert run.events("skip")[1].startswith("Step 6 passes over the batches numbered 7-8")
    run.attempt("data.skip_steps=", "train.steps=13").attempt("data.skip_steps=3,7-8,17", "train.steps=14")
    assert replay_batch(RunFolder(run.path), 14).batch_number == 18


@pytest.mark.parametrize("how", ["run.branch_from=parent", "data.allow_change=true"])
def test_a_longer_context_with_another_rope_base(new_run, model_folder, tmp_path, how):
    record = partial(_recording, tmp_path / "seen")
    parent = new_run("parent", "train.steps=4").attempt(plant=record)
    config = json.loads((parent.path / "model/config.json").read_text())
    config.pop("rope_parameters", None)
    (tmp_path / "long.json").write_text(json.dumps(config | {"rope_theta": 7.0}))
    longer = ["model.source=long.json", "data.seq_len=8", "train.steps=5", "model.dropout=0"]
    with pytest.raises(InputError, match=r"rope.* -> 7.*data\.allow_change=true"):
        parent.attempt(*longer)
    shutil.copytree(parent.path / "model", tmp_path / "oracle")
    shutil.copy(tmp_path / "long.json", tmp_path / "oracle/config.json")
    run = new_run("branch" if "branch" in how else "parent", *longer, how).attempt(plant=record)
    seen = sorted(read_lines(tmp_path / "seen"))
    assert len({token for *_, row in seen for token in row}) == 16 * 4 + 4 * 8
    ids = torch.tensor([row for step, _, row in seen if step == 5])
    loss = summed_loss(load_model(tmp_path / "oracle"), ids, ids + 1).item() / ids.numel()
    assert run.column("loss")[-1] == pytest.approx(loss, rel=1e-5)
    assert "-> 7" in run.events("model_changed")[0]
    assert load_model(run.path / "model").config.rope_parameters["rope_theta"] == 7


@pytest.fixture
def released(pool, tmp_path, monkeypatch):
    """NEVER REGENERATE tests/fixtures/mixture-v1. Commit ad0ccc9 saved it, after 4 steps of 4 samples."""
    monkeypatch.chdir(copy_released("mixture", tmp_path))
    usual = ["model.source=config.json", "data.train=web.npy:5,code.npy:3,books.npy:2", "data.seq_len=4"]
    usual += ["train.global_batch=4", "train.seed=3", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    return Run(pool, tmp_path / "run", *usual)


def test_a_released_checkpoint_of_a_mixture_resumes_on_the_samples_that_it_would_have_seen(released):
    """The values are those of that commit's uninterrupted run, in which every source begins a second epoch."""
    digests = " ".join(released.attempt("train.steps=20", stop_at=9).attempt("train.steps=20").column("batch_digest"))
    assert hashlib.sha256(digests.encode()).hexdigest().startswith("421cde29a5b799512cfc6a68a887302d")
    assert released.column("loss")[-1] == pytest.approx(5.713455229997635, rel=1e-5)


@pytest.mark.parametrize("sources", ["@web.npy:1,@code.npy:1,@books.npy:1", "@code.npy:1,@web.npy:2"])
def test_a_released_checkpoint_goes_on_with_unseen_samples_in_another_mixture(released, sources):
    def firsts(steps):
        return [each.tokens[0] for step in steps for each in replay_batch(RunFolder(released.path), step).samples]

    before = firsts(range(1, 5))
    sources = sources.replace("@", f"{released.path.parent}/")
    released.attempt(f"data.train={sources}", "data.allow_change=true", "train.steps=9")
    assert len({*before, *firsts(range(5, 10))}) == 36
