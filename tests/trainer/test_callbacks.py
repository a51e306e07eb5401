import shutil

import pytest
import torch

from meshwright import InputError, RunConfig, RunError
from meshwright.trainer.user_callbacks import find_callbacks
from tests.support import callbacks, program
from tests.support.attempts import Run, events, numbers
from tests.support.oracle import load_model
from tests.support.program import read_lines, save_tokens

HERE = "tests.support.callbacks"


@pytest.fixture
def new_run(pool, model_folder, tmp_path):
    def make(name, *callbacks, model="llama3-tied", layout="layout.pp=2 layout.dp=2 layout.zero=3"):
        data = f"data.train={save_tokens(tmp_path / 'ids.npy', 4000)} data.seq_len=24"
        named = ",".join(f"{HERE}:{callback}" for callback in callbacks)
        settings = f"model.source={model_folder(model)} {data} train.steps=4 {layout} run.callbacks={named}"
        return Run(pool, tmp_path / name, *settings.split())

    return make


@pytest.mark.parametrize(
    ("model", "layout"), [("llama3-tied", "layout.pp=2 layout.dp=2 layout.zero=3"), ("phi3", "layout.tp=2")]
)
def test_a_callback_logs_and_reads_the_whole_weights(new_run, model, layout):
    run = new_run("run", "SaveWeights", model=model, layout=layout).attempt()
    assert run.column("doubled_loss") == [2 * loss for loss in run.column("loss")]
    gathered = torch.load(run.path / "gathered.pt", weights_only=True)
    torch.testing.assert_close(gathered, dict(load_model(run.path / "model").state_dict()), rtol=0, atol=0)


def test_a_callback_stops_the_run_and_changes_no_number(new_run):
    run = new_run("stopped", "StopAt2", "SaveWeights").attempt()
    assert (run.column("step"), run.saved_steps()) == ([1, 2], [2])
    stop = read_lines(run.path / "events.jsonl")[-1]
    assert (stop["message"], stop["by_callback"]) == (
        f"Saved step 2 and stopped, as the callback {HERE}:StopAt2 asked.",
        True,
    )
    assert numbers(run.attempt().path) == numbers(new_run("plain").attempt().path)


@pytest.mark.parametrize(
    ("callback", "step", "cause"),
    [
        ("FailAt2", 2, r"ZeroDivisionError: .* \(callbacks\.py, line \d+\)"),
        ("OverwriteLoss", 1, "ValueError: 'loss' is one of the run's own metrics"),
        ("ReadLate", 2, "RuntimeError: the run has gone on since step 1"),
    ],
)
def test_an_exception_names_the_callback_and_loses_no_step(new_run, callback, step, cause):
    run = new_run("run", "SaveWeights", callback, layout="layout.dp=1")
    with pytest.raises(RunError, match=f"The callback {HERE}:{callback} failed after step {step}: {cause}.* is saved"):
        run.attempt()
    assert run.saved_steps() == [step] == run.column("step")[-1:]


@pytest.mark.slow
def test_the_command_finds_a_callback_in_its_folder_and_fails_without_a_restart(tmp_path):
    shutil.copy(callbacks.__file__, tmp_path / "mine.py")
    words = (
        "model.source=tiny",
        f"data.train={save_tokens(tmp_path / 'ids.npy', 4000)}",
        "data.seq_len=16",
        "layout.dp=2",
    )
    failed = program.run(*program.MESHWRIGHT, "train", *words, "run.callbacks=mine:FailAt2", cwd=tmp_path, status=1)
    assert "The callback mine:FailAt2 failed after step 2: ZeroDivisionError" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert events(tmp_path / "runs/tiny", "restart") == []


def test_a_callback_that_cannot_be_made_is_named(new_run):
    with pytest.raises(InputError, match=r"NeedsArguments could not be made: TypeError: .*patience"):
        new_run("run", "NeedsArguments", layout="layout.dp=1").attempt()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{HERE}:not_a_class", r"must be a class with a method after_step"),
        (f"{HERE}:Absent", "cannot be imported: AttributeError"),
        ("no_such_module:Name", "cannot be imported: ModuleNotFoundError"),
        ("mine.py:Name", r"package\.module:name, without a path or \.py"),
        ("mine.Name", r"package\.module:name"),
    ],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        find_callbacks(RunConfig(run={"callbacks": [name]}).run)
