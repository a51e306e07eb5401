"""Ranks start locally, under torchrun and as srun would start them, and a failure is told once."""

import ipaddress
import signal
import time

import pytest

from tests.support.program import (
    MESHWRIGHT,
    Program,
    free_port,
    planted,
    read_lines,
    run,
    srun_tasks,
    torchrun,
)


@pytest.mark.slow
def test_two_torchrun_nodes_and_srun_tasks_equal_a_local_launch(tmp_path, words):
    def losses(name):
        return [line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]

    words += ["train.steps=3", "layout.tp=2"]
    run(*MESHWRIGHT, *words, "--nproc=2")
    assert len(losses("run")) == 3

    port = free_port()
    node = [[*torchrun(port, 2, n, 2), "-m", "meshwright", *words, f"run.dir={tmp_path / 'nodes'}"] for n in (0, 1)]
    with Program(*node[0]) as first, Program(*node[1]) as second:
        assert (first.finish().stdout + second.finish().stdout).count("Trained to step 3") == 1
    assert losses("nodes") == pytest.approx(losses("run"), rel=1e-6)

    task = srun_tasks(2)
    command = [*MESHWRIGHT, *words, f"run.dir={tmp_path / 'tasks'}"]
    with Program(*command, env=task[0]) as first, Program(*command, env=task[1]) as second:
        first.finish()
        second.finish()
    assert losses("tasks") == losses("run")


@pytest.mark.slow
def test_bad_input_under_torchrun_is_told_once(words):
    program = run(*torchrun(free_port(), 1, 0, 3), "-m", "meshwright", *words, "layout.tp=2", status=1)
    assert program.stderr.count("needs a multiple of 2 ranks, and there are 3") == 1


def test_a_folder_that_rank_0_refuses_is_written_by_no_rank(tmp_path, words):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").touch()
    task = srun_tasks(2)
    with Program(*MESHWRIGHT, *words, env=task[0]) as first, Program(*MESHWRIGHT, *words, env=task[1]) as second:
        assert "holds notes.txt" in first.finish(2).stderr
        assert "Traceback" not in second.finish(1).stderr
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["notes.txt"]


def test_a_local_job_listens_on_loopback_only_and_dies_with_its_launcher(tmp_path, words):
    with Program(*MESHWRIGHT, *words, "train.steps=100000", "layout.tp=2", "layout.dp=2") as program:
        program.wait_until(lambda: read_lines(tmp_path / "run/metrics.jsonl"))
        sockets = [c for process in program.processes() for c in process.net_connections() if c.status == "LISTEN"]
        assert len(sockets) > 4
        assert [c.laddr for c in sockets if not ipaddress.ip_address(c.laddr.ip).is_loopback] == []
        program.process.kill()
        program.finish(-signal.SIGKILL)


def test_a_killed_rank_is_named(tmp_path, words):
    with Program(*MESHWRIGHT, *words, "train.steps=100000", "layout.dp=4", "run.max_restarts=0") as program:
        program.wait_until(lambda: read_lines(tmp_path / "run/metrics.jsonl"))
        program.ranks()[2].kill()
        assert "Rank 2 was killed by signal 9" in program.finish(1).stderr
    assert "Traceback" not in program.stderr
    assert "Rank 2 was killed" in read_lines(tmp_path / "run/events.jsonl")[-1]["message"]


@pytest.mark.parametrize("launcher", ["local", "torchrun"])
@pytest.mark.slow
def test_an_error_on_one_rank_is_shown_once(tmp_path, words, launcher):
    env = planted(tmp_path, "if (step, rank) == (2, 3): raise ZeroDivisionError('planted ' + 'fault')")
    start = MESHWRIGHT if launcher == "local" else [*torchrun(free_port(), 1, 0, 4), "-m", "meshwright"]
    stderr = run(*start, *words, "layout.tp=2", "layout.dp=2", env=env, status=1).stderr
    assert (stderr.count("planted fault"), stderr.count("error: Rank 3 failed"), stderr.count("error: ")) == (1, 1, 1)
    # It could have been bad luck the first time. The same traceback again ends the run.
    assert stderr.count("Restarting") == (launcher == "local")
    assert not (tmp_path / "run/model").exists()


def test_a_run_that_diverges_stops_and_leaves_no_model(tmp_path, words):
    stderr = run(*MESHWRIGHT, *words, "optimizer.lr=1e30", "layout.dp=2", status=1).stderr
    assert stderr.count("Lower optimizer.lr") == 1
    assert read_lines(tmp_path / "run/events.jsonl")[-1]["kind"] == "non_finite"
    assert not (tmp_path / "run/model").exists()


def test_bad_input_on_one_later_rank_is_told_and_sets_the_status(words):
    task = srun_tasks(2)
    with (
        Program(*MESHWRIGHT, *words, env=task[0]) as first,
        Program(*MESHWRIGHT, *words, "run.device=cuda", env=task[1]) as second,
    ):
        assert "sees no GPU" in second.finish(2).stderr
        # As srun does when a task fails. By then the other has heard of it, and waits.
        time.sleep(1)
        first.process.terminate()
        assert "error" not in first.finish(None).stderr
    assert first.process.returncode >= 0
