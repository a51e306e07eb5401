"""Real kills, freezes and signals, under the local agent and under torchrun."""

import os
import re
import signal

import pytest

from meshwright.launch.failure import Failure, RestartPolicy
from tests.support.attempts import Run, events, numbers
from tests.support.program import MESHWRIGHT, Program, free_port, planted, read_lines, run, save_tokens, torchrun

# While this file exists the run goes slowly, so that it cannot finish before the test has had its turn.
BRAKE = "if os.path.exists(os.environ['BRAKE']): time.sleep(0.2)"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def settings(model_folder, tmp_path_factory):
    data = save_tokens(tmp_path_factory.mktemp("data") / "tokens.npy", 200)
    model = [f"model.source={model_folder('llama', num_hidden_layers=2)}", "model.dropout=0.1", f"data.train={data}"]
    sizes = ["data.seq_len=8", "train.global_batch=4", "train.steps=60", "checkpoint.every=3"]
    return [*model, *sizes, "layout.tp=2", "layout.dp=2", "layout.micro_batch=2"]


@pytest.fixture(scope="module")
def uninterrupted(pool, settings, tmp_path_factory):
    return numbers(Run(pool, tmp_path_factory.mktemp("run"), *settings).attempt().path)


class Job:
    def __init__(self, folder, settings):
        self.folder, self.path, self.brake = folder, folder / "run", folder / "brake"
        self.words = ["train", *settings, f"run.dir={self.path}"]
        self.brake.touch()
        self.env = self.planting(BRAKE)

    def planting(self, *lines):
        return planted(self.folder, *lines) | ONE_THREAD | {"BRAKE": str(self.brake)}

    def wait_for_attempt(self, program, number):
        """Until that attempt has trained a few steps."""
        program.wait_until(lambda: len(events(self.path, "start")) == number)
        begun_at = len(read_lines(self.path / "metrics.jsonl"))
        program.wait_until(lambda: len(read_lines(self.path / "metrics.jsonl")) >= begun_at + 4)


@pytest.fixture
def job(tmp_path, settings):
    return Job(tmp_path, settings)


@pytest.mark.slow
def test_kills_and_freezes_change_no_number(job, uninterrupted):
    with Program(*MESHWRIGHT, *job.words, "run.hang_timeout=3s", env=job.env) as program:
        blows = [(0, signal.SIGKILL), (2, signal.SIGSTOP), (3, signal.SIGKILL)]
        for attempt, (rank, blow) in enumerate(blows, 1):
            job.wait_for_attempt(program, attempt)
            program.ranks()[rank].send_signal(blow)
        job.brake.unlink()
        assert "Traceback" not in program.finish().stderr
    assert numbers(job.path) == uninterrupted
    first, second, third = events(job.path, "restart")
    assert first.startswith("Rank 0 was killed by signal 9")
    assert re.match(r"Rank 2 has given no sign of life for \d+ s\. It never entered the \w+ of [\w ]+ over", second)
    assert third.startswith("Rank 3 was killed by signal 9")


@pytest.mark.slow
def test_a_rank_that_lives_but_is_stuck_is_named_with_the_collective_that_it_skipped(job, uninterrupted):
    env = job.planting(
        "if (step, rank) == (5, 3) and os.path.exists(os.environ['BRAKE']):",
        "    os.remove(os.environ['BRAKE']); time.sleep(1000)",
    )
    run(*MESHWRIGHT, *job.words, "run.hang_timeout=3s", env=env)
    (hang,) = events(job.path, "hang")
    assert re.fullmatch(
        r"Rank 3 has been stuck for \d+ s at sitecustomize\.py:\d+ \(\w+\)\. "
        r"It never entered the all_gather of weights over data, where rank 1 waits for it\.",
        hang,
    )
    assert numbers(job.path) == uninterrupted


@pytest.mark.slow
def test_a_frozen_single_rank_is_restarted(job):
    alone = ["layout.tp=1", "layout.dp=1", "run.hang_timeout=2s"]
    with Program(*MESHWRIGHT, *job.words, *alone, env=job.env) as program:
        job.wait_for_attempt(program, 1)
        program.ranks()[-1].suspend()
        job.brake.unlink()
        assert "Rank 0 has given no sign of life" in program.finish().stderr


@pytest.mark.slow
def test_a_slow_first_step_and_slow_saves_are_no_hang(job):
    env = job.planting(
        "if (step, rank) == (1, 1):",
        "    from meshwright.checkpoint.shard_file import ShardWriter as Writer",
        "    Writer.write = lambda *args, write=Writer.write: (time.sleep(4), write(*args))[1]",
        "    time.sleep(4)",
    )
    run(*MESHWRIGHT, *job.words, "train.steps=6", "run.hang_timeout=2s", env=env)
    assert (events(job.path, "hang"), len(events(job.path, "checkpoint"))) == ([], 2)


@pytest.mark.slow
def test_each_stop_signal_saves_and_a_second_job_is_kept_out(job, uninterrupted):
    command = [*MESHWRIGHT, *job.words, "checkpoint.every=1000"]
    stops = [
        lambda program: program.process.terminate(),
        lambda program: os.killpg(program.process.pid, signal.SIGUSR1),
        lambda program: os.killpg(program.process.pid, signal.SIGINT),
    ]
    for attempt, stop in enumerate(stops, 1):
        with Program(*command, env=job.env) as program:
            job.wait_for_attempt(program, attempt)
            if attempt == 1:
                for process in program.processes():
                    process.suspend()
                assert "in use by another job" in run(*command, status=2).stderr
                for process in program.processes():
                    process.resume()
            stop(program)
            assert "Run the same command to go on" in program.finish().stdout
        step = read_lines(job.path / "metrics.jsonl")[-1]["step"]
        assert (job.path / f"checkpoints/step-{step:08d}/manifest.json").exists()
        assert not (job.path / "model").exists()
    run(*command, env=ONE_THREAD)
    assert (numbers(job.path), events(job.path, "restart")) == (uninterrupted, [])


@pytest.mark.parametrize("launcher", ["local", "torchrun"])
@pytest.mark.slow
def test_running_out_of_memory_is_not_retried(job, launcher):
    env = job.planting("if (step, rank) == (5, 1): torch.empty(2**60, dtype=torch.uint8)")
    start = (
        MESHWRIGHT if launcher == "local" else [*torchrun(free_port(), 1, 0, 2, "--max-restarts=1"), "-m", "meshwright"]
    )
    stderr = run(*start, *job.words, "layout.dp=1", env=env, status=1).stderr
    assert (stderr.count("Rank 1 ran out of memory"), len(events(job.path, "start"))) == (1, 1)


@pytest.mark.slow
def test_two_nodes_survive_a_death_on_either_and_a_freeze(job, uninterrupted):
    port = free_port()
    commands = [
        [*torchrun(port, 2, node, 2, "--max-restarts=5"), "-m", "meshwright", *job.words, "run.hang_timeout=4s"]
        for node in (0, 1)
    ]
    with Program(*commands[0], env=job.env) as first, Program(*commands[1], env=job.env) as second:
        blows = [(second, signal.SIGKILL), (first, signal.SIGKILL), (second, signal.SIGSTOP)]
        for attempt, (node, blow) in enumerate(blows, 1):
            job.wait_for_attempt(first, attempt)
            node.ranks()[0].send_signal(blow)
        job.brake.unlink()
        first.finish()
        second.finish()
    assert numbers(job.path) == uninterrupted
    assert events(job.path, "restart")[2].startswith("Rank 2 has given no sign of life")


def test_the_limit_counts_restarts_that_bring_no_checkpoint():
    policy, kill = RestartPolicy(2), Failure("Rank 1 was killed.", "kill")
    assert [policy.refusal(kill, newest_checkpoint) for newest_checkpoint in (0, 0, 10, 10)] == [None] * 4
    assert "Giving up after run.max_restarts=2" in policy.refusal(kill, 10).message
