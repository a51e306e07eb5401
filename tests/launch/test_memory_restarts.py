"""The tier in memory under real launchers: killed ranks, a lost node, and the end of the job."""

import os
import shutil
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.two_tier import ADDRESSES, two_nodes
from tests.support.attempts import Run, numbers
from tests.support.program import MESHWRIGHT, Program, free_port, planted, read_lines, run, save_tokens, torchrun

pytestmark = pytest.mark.slow
BRAKE = "if os.path.exists(os.environ['BRAKE']): time.sleep(0.2)"


@pytest.fixture(scope="module")
def settings(model_folder, tmp_path_factory):
    data = save_tokens(tmp_path_factory.mktemp("data") / "tokens.npy", 2000)
    model = [f"model.source={model_folder('llama', num_hidden_layers=2)}", "model.dropout=0.1", f"data.train={data}"]
    sizes = ["data.seq_len=8", "train.global_batch=4", "train.steps=50", "checkpoint.every=1000"]
    return [*model, *sizes, "layout.tp=2", "layout.dp=2", "layout.zero=2", "layout.micro_batch=2"]


@pytest.fixture(scope="module")
def uninterrupted(pool, settings, tmp_path_factory):
    return numbers(Run(pool, tmp_path_factory.mktemp("run"), *settings).attempt().path)


class Job:
    def __init__(self, folder, settings):
        self.path, self.brake = folder / "run", folder / "brake"
        self.words = ["train", *settings, "checkpoint.memory=true", f"run.dir={self.path}"]
        self.brake.touch()
        self.env = planted(folder, BRAKE) | {"OMP_NUM_THREADS": "1", "BRAKE": str(self.brake)}

    def lines(self, kind):
        return [line for line in read_lines(self.path / "events.jsonl") if line["kind"] == kind]

    def wait_for_attempt(self, program, number):
        program.wait_until(lambda: len(self.lines("start")) == number, timeout_s=100)
        begun_at = self.lines("start")[-1]["step"]
        program.wait_until(lambda: len(read_lines(self.path / "metrics.jsonl")) >= begun_at + 4)

    def check(self, restarts, uninterrupted):
        assert [(line["tier"], line["steps_lost"] <= 1) for line in self.lines("restart")] == [
            ("memory", True)
        ] * restarts
        assert [line["step"] for line in self.lines("checkpoint")] == [50]
        assert numbers(self.path) == uninterrupted


@pytest.fixture
def job(tmp_path, settings):
    return Job(tmp_path, settings)


def holders(program):
    """Its processes that have a file of the tier open."""

    def holds(process):
        with suppress(OSError):
            return any("memfd:meshwright" in str(fd.readlink()) for fd in Path(f"/proc/{process.pid}/fd").iterdir())

    return [process for process in program.processes() if holds(process)]


def test_killed_ranks_cost_a_step_and_do_not_use_up_the_restarts(job, uninterrupted):
    with Program(*MESHWRIGHT, *job.words, "run.max_restarts=2", env=job.env) as program:
        for attempt, rank in enumerate((0, 3, 1, 2), 1):
            job.wait_for_attempt(program, attempt)
            program.ranks()[rank].kill()
        job.brake.unlink()
        assert "Traceback" not in program.finish().stderr
    job.check(4, uninterrupted)


def test_under_torchrun_and_a_wrapper_the_memory_outlives_the_ranks(job, uninterrupted):
    wrapper = ["--no-python", "bash", "-c", '"$@"; exit $?', "wrapper", *MESHWRIGHT]
    with Program(*torchrun(free_port(), 1, 0, 4, "--max-restarts=1"), *wrapper, *job.words, env=job.env) as program:
        job.wait_for_attempt(program, 1)
        program.ranks()[0].kill()
        job.brake.unlink()
        program.finish()
    job.check(1, uninterrupted)


def test_a_stop_signal_to_every_process_still_saves(job):
    with Program(
        *torchrun(free_port(), 1, 0, 4, "--max-restarts=1"), "-m", "meshwright", *job.words, env=job.env
    ) as program:
        job.wait_for_attempt(program, 1)
        for process in holders(program):
            process.terminate()
        program.finish()
    assert [line["step"] for line in job.lines("checkpoint")] == [line["step"] for line in job.lines("stop")] != []


def test_a_slow_copy_is_no_hang(job, tmp_path):
    slow = "S._complete = lambda *args, real=S._complete: (time.sleep(7 * (args[2] == 3)), real(*args))[1]"
    env = planted(tmp_path, setup=f"from meshwright.trainer.memory_saves import MemorySaves as S\n{slow}")
    run(*MESHWRIGHT, *job.words, "train.steps=6", "run.hang_timeout=3s", env=env)
    assert (len(job.lines("start")), job.lines("hang")) == (1, [])


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_the_memory_is_freed_when_the_launcher_is_killed_outright(job, under_torchrun):
    launcher = (
        [*torchrun(free_port(), 1, 0, 4, "--max-restarts=1"), "-m", "meshwright"] if under_torchrun else MESHWRIGHT
    )
    in_shm = {*Path("/dev/shm").iterdir()}
    with Program(*launcher, *job.words, env=job.env) as program:
        job.wait_for_attempt(program, 1)
        ranks, held = program.ranks(), holders(program)
        assert {*held} - {*ranks}
        assert not [path for path in {*Path("/dev/shm").iterdir()} - in_shm if "meshwright" in path.name]
        # torchrun's own ranks outlive it.
        for process in (program.process, *ranks * under_torchrun):
            process.send_signal(signal.SIGKILL)
        program.finish(-signal.SIGKILL)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("tc"), reason="namespaces need root and iproute2")
@pytest.mark.parametrize("lost", [0, 1], ids=["the node of rank 0", "the other"])
def test_a_lost_node_costs_a_step_once_a_replacement_joins(job, uninterrupted, lost):
    def agent(node):
        meeting, env = [f"--master-addr={ADDRESSES[0]}", f"--node-rank={node}"], job.env
        if lost == 0:
            # A static rendezvous would go with that node.
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[1]}:29400", "--rdzv-id=job"]
            meeting += [f"--rdzv-conf=is_host={node},keep_alive_interval=1", f"--local-addr={ADDRESSES[node]}"]
            env = env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        words = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=5"]
        # `Program` keeps torchrun's own commands on loopback, and here the link is the namespaces'.
        inside = ["ip", "netns", "exec", nodes[node], "env", "GLOO_SOCKET_IFNAME=eth0"]
        return stack.enter_context(Program(*inside, *words, *meeting, "-m", "meshwright", *job.words, env=env))

    with ExitStack() as stack:
        nodes = stack.enter_context(two_nodes("1gbit"))
        survivor, victim = agent(1 - lost), agent(lost)
        job.wait_for_attempt(survivor, 1)
        doomed = victim.processes()
        assert len(holders(victim)) == 3
        for process in sorted(doomed, key=lambda process: process.pid):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        victim.finish(-signal.SIGKILL)
        replacement = agent(lost)
        job.wait_for_attempt(survivor, 2)
        job.brake.unlink()
        survivor.finish(), replacement.finish()
    job.check(1, uninterrupted)
    assert "of its node and of another" in job.lines("memory_tier")[-1]["message"]
