"""A run's length in tokens and in epochs."""

import json

import pytest

import meshwright
from meshwright import InputError, RunConfig
from meshwright.launch.training import train_on
from tests.support import program
from tests.support.attempts import PoolLauncher, numbers


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("2e9", 2 * 10**9), ("300B", 3 * 10**11), ("1.1 t", 11 * 10**11), ("1,000", 1000), ("5k", 5000)],
)
def test_spellings_of_a_budget(text, tokens):
    assert RunConfig.load(None, f"train.tokens={text}").train.tokens == tokens


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.tokens=2G", "not a number of tokens. Write 300B"),
        ("train.tokens=0", "greater than or equal to 1"),
        ("train.epochs=0", "greater than 0"),
        ("train.steps=100 train.tokens=1M", "train.steps=100 and train.tokens=1000000 each say how long"),
        ("train.epochs=2 train.tokens=1M", "train.tokens=1000000 and train.epochs=2.0 each say how long"),
    ],
)
def test_bad_lengths(words, message):
    with pytest.raises(InputError, match=message):
        RunConfig.load(None, *words.split())


def test_a_new_length_replaces_that_of_a_file_or_of_a_copy(tmp_path):
    (path := tmp_path / "run.toml").write_text((budget := RunConfig(train={"tokens": 2e9})).to_toml())
    assert RunConfig.load(path) == budget == budget.replace(train={"seed": 0})
    for config in (RunConfig.load(path, "train.steps=7"), budget.replace(train={"steps": 7})):
        assert (config.train.steps, config.train.tokens) == (7, None)
    path.write_text("[train]\nsteps = 7\n")
    assert RunConfig.load(path, "train.epochs=2").train.length == "train.epochs=2.0"


def test_a_budget_is_the_run_of_as_many_steps_and_its_run_toml_extends_it(new_run, pool):
    run = new_run("train.tokens=300").attempt()
    assert numbers(run.path) == numbers(new_run("train.steps=5", "steps").attempt().path)
    assert "for 5 steps, 320 tokens" in run.events("start")[0]
    path = run.path / "run.toml"

    def again(*words):
        config = RunConfig.load(path, *words)
        train_on(PoolLauncher(pool, config, None, None, None), config)
        return len(run.column("step"))

    assert again() == 5
    assert len(run.events("start")) == 1
    with pytest.raises(InputError, match=r"no step is left to use them. Raise train.tokens"):
        again("train.tokens=100")
    assert again("train.tokens=448") == 7
    assert again("train.steps=8") == 8
    assert again("train.tokens=576", "train.global_batch=4") == 10
    path.write_text(path.read_text().replace("steps = 10", "steps = 20"))
    with pytest.raises(InputError, match=r"train.steps=20 and train.tokens=576 each say"):
        again()


def test_a_budget_counts_what_was_trained_through_changes_of_the_batch_the_skips_and_the_length(new_run):
    run = new_run("train.tokens=1000").attempt("train.batch_ramp=2:2", "data.skip_steps=2", stop_at=3)
    run.attempt("train.global_batch=4", "data.skip_steps=2,6-7", stop_at=6)
    run.attempt("train.global_batch=6", "data.seq_len=16", "data.allow_change=true", die_at=10)
    run.attempt("train.global_batch=6", "data.seq_len=16")
    # (2 + 8 + 8) x 8 + 3 x 4 x 8 = 240 tokens in six steps. The rest takes 760 / 96 more.
    assert run.column("step")[-1] == 6 + 8
    assert "for 14 steps, 1,008 tokens" in run.events("start")[-1]
    assert run.column("lr")[-1] == pytest.approx(3e-5)


def test_epochs_end_with_the_batch_that_holds_their_last_sample(new_run):
    run = new_run("train.epochs=1.1 train.global_batch=10").attempt()
    assert run.column("data_position")[-1] == 110
    assert run.events("length") == ["train.epochs=1.1 is 110 samples."]
    run = new_run("train.epochs=1", "changed").attempt(stop_at=3).attempt("train.global_batch=20", "data.skip_steps=4")
    assert run.column("data_position") == [8, 16, 24, 64, 84, 104]
    assert run.events("length")[-1].endswith("filled up with the 4 that follow.")
    with pytest.raises(InputError, match=r"train.epochs counts samples"):
        run.attempt("train.epochs=2", "data.seq_len=4", "data.allow_change=true")


def test_an_epoch_of_a_weighted_mixture_repeats_no_source(new_run, tmp_path):
    small = program.save_tokens(tmp_path / "small.npy", 10 * 8 + 1)
    run = new_run(f"train.epochs=1 train.global_batch=4 data.train={tmp_path}/tokens.npy:1,{small}:1").attempt()
    assert run.column("data_position")[-1] == 20
    assert "where the first of its sources would repeat" in run.events("length")[0]


def test_a_profiled_step_is_checked_against_the_budget_and_not_the_default_steps(new_run):
    with pytest.raises(InputError, match=r"has 6, and the run ends at train.steps=5"):
        new_run("train.tokens=300 run.profile_steps=6").attempt()
    assert new_run("train.tokens=1M run.profile_steps=200").attempt(stop_at=1).column("step") == [1]


def test_a_plan_prices_the_runs_own_length(capsys):
    def planned(*words):
        config = RunConfig.load(None, "model.source=tiny", "data.seq_len=16", *words)
        return meshwright.plan(config, "dgx-h100", devices=1).tokens

    assert planned("train.tokens=2B") == 2 * 10**9
    assert planned("train.steps=10", "train.batch_ramp=2:4") == (4 * 2 + 6 * 8) * 16
    assert planned("train.epochs=2", "run.resolved_length=3,384") == 384
    assert not capsys.readouterr().err
    planned("train.epochs=2")
    assert "cannot tell how long train.epochs=2.0 is" in capsys.readouterr().err


@pytest.mark.slow
def test_the_commands_take_a_budget_and_a_ramp(new_run):
    run = new_run("train.tokens=200 train.batch_ramp=2:2,4:3 layout.dp=2")
    assert "PASSED" in program.run(*program.MESHWRIGHT, "check", *run.settings).stdout
    program.run(*program.MESHWRIGHT, "verify", *run.settings)
    assert "#SBATCH" in program.run(*program.MESHWRIGHT, "slurm", "--nodes=1", "run.device=cpu", *run.settings).stdout
    assert f"The model is in {run.path}" in program.run(*program.MESHWRIGHT, "train", *run.settings).stdout
    status = json.loads(program.run(*program.MESHWRIGHT, "status", run.path, "--json").stdout)
    assert (status["state"], status["step"], status["steps"]) == ("finished", 6, 6)
