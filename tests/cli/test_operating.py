"""What an operator reads on a bad night: the progress lines, `status`, `batch` and the comparison of runs."""

import json
import os
import re
import shutil
import signal
import time

import pytest
from typer.testing import CliRunner

import meshwright
from meshwright import InputError, RunConfig
from meshwright.cli.app import app
from meshwright.runlog.folder import RunFolder
from tests.runlog.pages import Page, event, steps, write_run
from tests.support.attempts import Run
from tests.support.program import MESHWRIGHT, ROOT, Program, read_lines, run

TEXT = "".join(f"Line {number} is \x1b[31mred. " for number in range(200))


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def status(folder):
    return json.loads(command("status", folder, "--json"))


@pytest.fixture
def words(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    return ["model.source=tiny", f"data.train={text}", "data.seq_len=32", "train.global_batch=2", "train.steps=6"]


def test_status_follows_a_run_to_its_end(pool, words, tmp_path):
    attempts = Run(pool, tmp_path / "run", *words, "checkpoint.every=2", f"data.validation={tmp_path}/text.txt")
    found = status(attempts.attempt(stop_at=3).path)
    assert [found[key] for key in ("state", "step", "steps", "loss")] == ["stopped", 3, 6, attempts.column("loss")[-1]]
    assert (found["last_save"]["step"], found["eta_s"] > 0) == (3, True)
    assert "failed at step 4 of 6" in command("status", attempts.attempt(die_at=5).path)
    found = status(attempts.attempt().path)
    last = read_lines(attempts.path / "metrics.jsonl")[-1]
    assert (found["state"], found["val_loss"]) == ("finished", last["val_loss"])
    assert status(ROOT / "tests/fixtures/mixture-v1/run")["state"] == "finished"
    with pytest.raises(InputError, match="is not a run's folder"):
        status(tmp_path)


def test_a_job_that_lives_and_ends_no_step_has_stalled(tmp_path):
    folder = RunFolder(write_run(tmp_path, steps(5), [event(time.time(), "start", step=0)]))
    with folder.claimed():
        assert [status(tmp_path)[key] for key in ("state", "eta_s")] == ["running", 30]
        os.utime(folder.metrics.path, (time.time() - 300,) * 2)
        assert command("status", tmp_path).splitlines()[:2] == [
            "stalled at step 5 of 20, loss 2.2000",
            "No step has ended for 5 min.",
        ]


def test_warnings_stay_open_until_they_are_settled_or_their_steps_are_undone(tmp_path):
    told = [("start", 0), ("checkpoint_failed", 2), ("spike", 3), ("checkpoint", 4), ("divergence", 9), ("start", 4)]
    events = [event(1, kind, "info" if kind in ("start", "checkpoint") else "warning", step=n) for kind, n in told]
    for count, kinds in ((3, ["checkpoint_failed", "spike"]), (5, ["spike", "divergence"]), (6, ["spike"])):
        assert [each["kind"] for each in status(write_run(tmp_path, steps(9), events[:count]))["warnings"]] == kinds


@pytest.mark.slow
def test_status_of_a_live_job_a_frozen_one_and_a_killed_one(words, tmp_path):
    with Program(*MESHWRIGHT, "train", *words, "train.steps=1000000", f"run.dir={tmp_path}/run") as program:
        program.wait_until(lambda: read_lines(tmp_path / "run/metrics.jsonl"))
        assert status(tmp_path / "run")["state"] == "running"
        os.killpg(program.process.pid, signal.SIGSTOP)
        program.wait_until(lambda: status(tmp_path / "run")["state"] == "stalled")
    assert "killed" in status(tmp_path / "run")["reason"]


def test_batch_shows_the_text_at_each_position_and_refuses_other_data(pool, words, tmp_path):
    attempts = Run(pool, tmp_path / "run", *words).attempt(stop_at=4)
    coming = json.loads(command("batch", attempts.path, 5, "--json"))
    assert (coming["loss"], coming["batch_digest"]) == (None, attempts.attempt().column("batch_digest")[4])
    for sample in coming["samples"]:
        assert sample["text"] == TEXT[sample["position"] : sample["position"] + 33]
        assert sample["loss_mask"] == [0] + [1] * 32
    shown = command("batch", attempts.path, 5)
    assert (f"had loss {attempts.column('loss')[4]:.4f}" in shown, "[31m" in shown, "\x1b" in shown) == (1, 1, 0)
    with pytest.raises(InputError, match=r"ends at train\.steps=6"):
        command("batch", attempts.path, 7)
    (tmp_path / "text.txt").write_text(TEXT.upper())
    with pytest.raises(InputError, match=r"text\.txt no longer holds the tokens"):
        command("batch", attempts.path, 5)


def test_batch_reads_the_oldest_stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", tmp_path / "copy"))
    assert json.loads(command("batch", "run", 4, "--json"))["batch_digest"] == "f714bb1b83d46b2b"


def test_a_report_compares_runs_and_their_names_stay_text(tmp_path):
    first = write_run(tmp_path / "<script>one", steps(20), [event(1, "start"), event(50, "finish", step=20)])
    second = write_run(tmp_path / "$two$", steps(9), [event(1, "start"), event(9, "divergence", "warning", "Up!")])
    (second / "run.toml").write_text("[train]\nsteps = 20\n[optimizer]\nlr = 3.5\n")
    assert command("report", first, second).strip() == str(first / "comparison.html")
    page = Page((first / "comparison.html").read_text())
    assert "script" not in page.tags
    assert all(words in page.text for words in ("<script>one", "$two$: Up!", "optimizer.lr", "3.5"))
    assert "train.steps" not in page.text


def test_piped_progress_and_the_last_line_tell_of_a_divergence(words, tmp_path):
    program = run(*MESHWRIGHT, "train", *words, "optimizer.lr=3", "train.steps=20", f"run.dir={tmp_path}/run")
    line = r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d step 1/20 .* loss 5\.\d+  lr \S+  grad norm \S+ .* ETA \S+ \w+$"
    assert re.search(line, program.stderr)
    assert re.search(r"It diverged at step \d+\.", program.stdout)


@pytest.mark.slow
def test_the_result_has_the_validation_loss(words, tmp_path):
    config = RunConfig.load(None, *words, f"data.validation={tmp_path}/text.txt", f"run.dir={tmp_path}/run")
    result = meshwright.train(config)
    assert (result.val_loss, result.diverged_at) == (read_lines(tmp_path / "run/metrics.jsonl")[-1]["val_loss"], None)
    assert meshwright.train(config) == result
