"""The real libraries, offline."""

import json
import os
import signal
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from meshwright import InputError, RunConfig, train
from meshwright.runlog.dashboards import keeper
from meshwright.runlog.dashboards.sink import check_sinks
from tests.runlog.written import OFFLINE, tensorboard_curves, wandb_curve, wandb_records
from tests.support.attempts import Run, events
from tests.support.program import MESHWRIGHT, planted, read_lines, run, save_tokens


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    private = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for key, value in (OFFLINE | private).items():
        monkeypatch.setenv(key, value)


@pytest.fixture
def settings(model_folder, tmp_path):
    model, data = model_folder("llama", num_hidden_layers=1), save_tokens(tmp_path / "tokens.npy", 2000)
    sizes = ["data.seq_len=8", "train.global_batch=2", "train.steps=9", "checkpoint.every=4"]
    return [f"model.source={model}", f"data.train={data}", f"run.dir={tmp_path / 'run'}", *sizes]


@pytest.mark.slow
def test_a_killed_run_continues_both_curves_with_each_step_once(settings, tmp_path):
    run_dir, once = tmp_path / "run", str(tmp_path / "killed")
    kill = (
        f"if step == 8 and not os.path.exists({once!r}): os.mkdir({once!r}), time.sleep(0.5), os.kill(os.getpid(), 9)"
    )
    env = planted(tmp_path, kill)
    # Only the ranks need what is planted, and it imports torch.
    site = tmp_path / "sitecustomize.py"
    site.write_text(f"import sys\nif '-P' not in sys.orig_argv: exec({site.read_text()!r})")
    env["PYTHONPATH"] = os.pathsep.join([env["PYTHONPATH"], os.environ.get("PYTHONPATH", "")])
    validation = [f"data.validation={save_tokens(tmp_path / 'held-out.npy', 50)}", "train.validate_every=3"]
    program = run(*MESHWRIGHT, "train", *settings, "run.tensorboard=true", "run.wandb=team/tiny", *validation, env=env)

    lines, curves = read_lines(run_dir / "metrics.jsonl"), tensorboard_curves(run_dir)
    assert "3 step(s) will be redone" in events(run_dir, "restart")[0]
    by_source = {f"val_loss/{path}" for path in lines[-1].pop("val_loss_by_source")}
    assert curves.keys() == lines[-1].keys() - {"step", "batch_digest"} | by_source
    for name in ("loss", "grad_norm", "lr", "val_loss", "val_perplexity"):
        expected = [(line["step"], line[name]) for line in lines if name in line]
        assert wandb_curve(run_dir, name) == expected
        assert curves[name] == [(step, pytest.approx(value, rel=1e-6)) for step, value in expected]
    assert f"val loss {lines[2]['val_loss']:.4f}  perplexity" in program.stderr
    first, second = wandb_records(run_dir, "run")
    assert (second.run_id, second.entity, second.project, second.display_name) == (first.run_id, "team", "tiny", "run")
    assert {item.key: json.loads(item.value_json) for item in second.config.update}["train"]["steps"] == 9
    assert [end.exit_code for end in wandb_records(run_dir, "exit")] == [1, 0]
    assert [event for event in events(run_dir, "dashboard") if "failed" in event] == []


def test_a_sink_that_cannot_write_costs_a_warning_and_no_step(pool, settings, tmp_path):
    run_dir = tmp_path / "run"
    run_dir.mkdir()
    (run_dir / ".meshwright.lock").touch()
    (run_dir / "tensorboard").touch()
    Run(pool, run_dir, *settings).attempt("run.tensorboard=true")
    (warning,) = events(run_dir, "dashboard")
    assert "The tensorboard sink failed: [Errno 17] File exists" in warning
    assert len(read_lines(run_dir / "metrics.jsonl")) == 9


def log_steps(run_dir, steps, loss=1.0):
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": step, "loss": loss}) + "\n" for step in steps)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def open_sink(run_dir, resumed_step=0):
    """Yields what it has told, and its process."""
    told = []
    with keeper.sinks_running(["tensorboard"], run_dir, resumed_step, lambda *event: told.append(event)):
        wait_until(lambda: told)
        (feeder,) = (child for child in psutil.Process().children() if str(run_dir) in child.cmdline())
        yield told, feeder
    assert not feeder.is_running()


def test_tensorboard_catches_up_and_shows_redone_steps_as_they_are_now(tmp_path):
    log_steps(tmp_path, range(1, 1201))
    with open_sink(tmp_path, resumed_step=1200):
        log_steps(tmp_path, range(1201, 1211))
    (tmp_path / "metrics.jsonl").unlink()
    log_steps(tmp_path, range(1, 1205))
    with open_sink(tmp_path, resumed_step=1204):
        log_steps(tmp_path, [1205, 1206], loss=2.0)
    assert tensorboard_curves(tmp_path)["loss"] == [(step, 1.0 + (step > 1204)) for step in range(1, 1207)]


@pytest.mark.parametrize(("blow", "cause"), [(signal.SIGKILL, "its process has ended"), (signal.SIGSTOP, "has hung")])
def test_a_sink_that_dies_or_hangs_is_replaced_and_loses_nothing(tmp_path, monkeypatch, blow, cause):
    monkeypatch.setattr(keeper, "FIRST_RETRY_S", 0.5)
    log_steps(tmp_path, [1, 2])
    with open_sink(tmp_path) as (told, feeder):
        feeder.send_signal(blow)
        with monkeypatch.context() as impatient:
            impatient.setattr(keeper, "SILENCE_LIMIT_S", 0.3)
            wait_until(lambda: len(told) > 1)
        log_steps(tmp_path, [3, 4])
        wait_until(lambda: len(told) > 2)
    assert [severity for severity, _ in told] == ["info", "warning", "info"]
    assert cause in told[1][1]
    assert [step for step, _ in tensorboard_curves(tmp_path)["loss"]] == [1, 2, 3, 4]


def test_a_sink_that_hangs_does_not_keep_the_run_from_ending(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "CLOSING_LIMIT_S", 0.3)
    with open_sink(tmp_path) as (told, feeder):
        feeder.suspend()
    assert told[-1][0] == "warning"
    assert "had not finished 0.3 s after the last step" in told[-1][1]


def test_an_error_in_the_feeder_is_named(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard/bookmark.json").write_text('{"version": 2}')
    told = []
    with keeper.sinks_running(["tensorboard"], tmp_path, 0, lambda *event: told.append(event)):
        pass
    ((severity, message),) = told
    assert severity == "warning"
    assert "bookmark.json cannot be read" in message


@pytest.mark.parametrize("setting", ["run.tensorboard=true", "run.wandb=tiny"])
def test_a_missing_library_is_refused_though_a_folder_has_its_name(tmp_path, monkeypatch, setting):
    name = setting[4:].partition("=")[0]
    (tmp_path / name).mkdir()
    settings = RunConfig.load(None, setting).run
    check_sinks(settings)
    monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=f"pip install {name}"):
        check_sinks(settings)


@pytest.mark.parametrize("project", ["false", "True", "a/b/c", "a:b", "team/", "x" * 129])
def test_what_names_no_project_is_refused(project):
    with pytest.raises(InputError, match="does not name a project"):
        check_sinks(RunConfig(run={"wandb": project}).run)


def test_train_refuses_before_it_writes(settings, tmp_path):
    with pytest.raises(InputError, match="does not name a project"):
        train(RunConfig.load(None, *settings, "run.wandb=true"))
    assert not (tmp_path / "run").exists()
