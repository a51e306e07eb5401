"""Whatever strikes a run, it ends on the uninterrupted run's numbers or stops with the true cause."""

import os
import random
import shutil

import pytest

from meshwright.runlog.events import last_word
from meshwright.runlog.folder import RunFolder
from tests.support.attempts import Run, events, numbers
from tests.support.mishaps import CONSOLES, MISHAPS, NO_FLOCK, bad_console, striking
from tests.support.program import MESHWRIGHT, Program, free_port, run, save_tokens, torchrun

STEPS, TOKENS = 36, 2000
SETTINGS = ("model.dropout=0.1", "data.seq_len=8", "train.global_batch=4", f"train.steps={STEPS}", "layout.dp=2")
# More seeds are a soak test: MISHAP_SEEDS=50 pytest tests/launch/test_mishaps.py -k mix
SEEDS = range(int(os.environ.get("MISHAP_SEEDS", 3)))


class Stage:
    def __init__(self, path, source):
        self.path, self.run, self.tokens = path, path / "run", save_tokens(path / "tokens.npy", TOKENS)
        self.source = shutil.copytree(source, path / "source")
        self.settings = [*SETTINGS, f"model.source={self.source}", f"data.train={self.tokens}", "checkpoint.every=2"]

    def train(self, launcher, env, *more, status=0, console=None):
        start = MESHWRIGHT
        if launcher == "torchrun":
            start = [*torchrun(free_port(), 1, 0, 2, "--max-restarts=5"), "-m", "meshwright"]
        words = ["train", *self.settings, f"run.dir={self.run}", *more]
        program = run(*start, *words, env=env, status=status, console=console)
        # torchrun ends any failed job with a traceback of its own.
        assert program.stderr.count("Traceback") <= (launcher == "torchrun" and program.process.returncode != 0)
        return program

    def last_word(self):
        return last_word(RunFolder(self.run).read_events())


@pytest.fixture(scope="module")
def source(model_folder):
    return model_folder("llama", num_hidden_layers=2)


@pytest.fixture
def stage(tmp_path, source):
    return Stage(tmp_path, source)


@pytest.fixture(scope="module")
def uninterrupted(pool, source, tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("whole"), source)
    return numbers(Run(pool, stage.run, *stage.settings).attempt().path)


both_launchers = pytest.mark.parametrize("launcher", ["local", "torchrun"])


@both_launchers
@pytest.mark.slow
def test_a_restart_needs_no_source_and_storage_errors_and_a_touch_pass(stage, launcher, uninterrupted):
    names = ["stale tokens", "stale log", "failed sync", "removed source and a kill", "touched tokens"]
    stage.train(launcher, striking(stage.path, [(5 * n, 0, name) for n, name in enumerate(names, 1)], NO_FLOCK))
    assert numbers(stage.run) == uninterrupted
    troubles = "\n".join(events(stage.run, "storage"))
    assert all(words in troubles for words in ("tokens.npy: Stale file handle", "metrics.jsonl: Stale", "Input/output"))
    assert f"{stage.tokens} changed while in use" in events(stage.run, "restart")[1]


@both_launchers
@pytest.mark.parametrize("mishap", ["edited tokens", "replaced tokens and a kill"])
@pytest.mark.slow
def test_a_restart_refuses_changed_data_although_its_command_allows_a_change(stage, launcher, mishap, uninterrupted):
    env = striking(stage.path, [(9, 1, mishap)])
    assert str(stage.tokens) in stage.train(launcher, env, "data.allow_change=true", status=1).stderr
    assert str(stage.tokens) in stage.last_word().message
    assert stage.last_word().details["would_recur"]
    save_tokens(stage.tokens, TOKENS)
    stage.train(launcher, env)
    assert numbers(stage.run) == uninterrupted


@both_launchers
@pytest.mark.parametrize(("mishap", "cause"), [("moved folder", "was removed or moved"), ("takeover", "taken over")])
@pytest.mark.slow
def test_a_job_that_has_lost_its_folder_is_not_restarted(stage, launcher, mishap, cause):
    assert cause in stage.train(launcher, striking(stage.path, [(9, 0, mishap)]), status=1).stderr
    (left,) = stage.path.glob("*/metrics.jsonl")
    assert (len(left.read_text().splitlines()), len(events(left.parent, "start"))) == (8, 1)
    assert stage.run.exists() == (mishap == "takeover")


@pytest.mark.parametrize("kind", CONSOLES)
@pytest.mark.slow
def test_a_bad_console_changes_no_status_and_a_hang_up_saves(stage, kind, uninterrupted):
    env, files = striking(stage.path, [(7, 0, "hang-up")]), bad_console(kind)
    stage.train("local", env, console=files[0])
    assert RunFolder(stage.run).checkpoints.steps()[0] == stage.last_word().step == 7
    stage.train("local", env, "data.seq_len=4", status=2, console=files[0])
    stage.train("local", env, console=files[0])
    assert (numbers(stage.run), events(stage.run, "restart")) == (uninterrupted, [])
    for file in files:
        file.close()


def _true_cause_and_repair(stage, program, is_heard):
    """It reads what is amiss from the disk, and not from the program."""
    if (stage.path / "moved").exists():
        assert not stage.run.exists()
        assert "was removed or moved" in program.stderr or not is_heard
        (stage.path / "moved").rename(stage.run)
    elif (lock := stage.run / ".meshwright.lock").read_text().endswith("another-host"):
        assert "taken over" in program.stderr or not is_heard
        lock.write_text("")
    else:
        assert not stage.tokens.exists() or stage.tokens.read_bytes() != stage.tokens.with_name("good.npy").read_bytes()
        assert str(stage.tokens) in stage.last_word().message
    shutil.copyfile(stage.tokens.with_name("good.npy"), stage.tokens)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_random_mix_of_all_mishaps(stage, seed, uninterrupted, model_folder):
    rng = random.Random(seed)
    names = rng.sample(list(MISHAPS), 10)
    # From the step at which a checkpoint is sure to exist, and with room for the last one to be noticed.
    plan = [(step, rng.randrange(2), name) for step, name in zip(range(5, STEPS - 2, 3), names, strict=True)]
    env, other_weights = striking(stage.path, plan, rng.choice(["", NO_FLOCK])), model_folder("llama")
    save_tokens(stage.tokens.with_name("good.npy"), TOKENS)
    for _ in range(len(plan) + 1):
        launcher = rng.choice(["local", "torchrun"])
        files = bad_console(rng.choice(CONSOLES)) if launcher == "local" and rng.random() < 0.3 else [None]
        more = ["data.allow_change=true"] * (rng.random() < 0.5)
        program = stage.train(launcher, env, *more, status=None, console=files[0])
        if program.process.returncode:
            is_heard = not files[0] and not any(name.startswith("console") for name in names)
            _true_cause_and_repair(stage, program, is_heard)
        elif stage.last_word().kind == "finish":
            break
        else:
            assert (stage.last_word().kind, "hang-up" in names) == ("stop", True)
            shutil.copyfile(stage.tokens.with_name("good.npy"), stage.tokens)
        if rng.random() < 0.3:
            stage.train("local", env, f"model.source={other_weights}", status=2)
    assert len(list(stage.path.glob("struck-*"))) == len(plan)
    assert numbers(stage.run) == uninterrupted


@pytest.mark.slow
def test_exports_succeed_while_the_run_prunes(stage, tmp_path):
    endless = [*stage.settings, f"run.dir={stage.run}", "train.steps=100000", "checkpoint.every=1", "checkpoint.keep=1"]
    with Program(*MESHWRIGHT, "train", *endless) as program:
        program.wait_until(lambda: events(stage.run, "checkpoint"))
        for number in range(4):
            run(*MESHWRIGHT, "export", stage.run, tmp_path / f"out-{number}")
        program.process.terminate()
        program.finish()
    assert len({path.read_bytes() for path in tmp_path.glob("out-*/model.safetensors")}) == 4
    assert len(list((stage.run / "checkpoints").iterdir())) == 1
