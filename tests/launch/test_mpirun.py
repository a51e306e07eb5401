"""Ranks that mpirun started, and jobs that leave nodes of their allocation idle."""

import ipaddress
import shutil
import signal
import socket
from contextlib import ExitStack

import pytest

from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.launch.meeting import meeting_point
from meshwright.launch.seat import Seat, idle_nodes_warning, seat_from_environment
from meshwright.launch.survey import locate
from tests.support.attempts import events
from tests.support.program import MESHWRIGHT, Program, free_port, read_lines, run, torchrun

BATCH = "SLURM_JOB_NUM_NODES=2 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0"
# mpirun starts a helper on each node through srun, and the ranks inherit its variables.
HELPERS = f"{BATCH} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE={} OMPI_COMM_WORLD_LOCAL_RANK={} OMPI_COMM_WORLD_LOCAL_SIZE={}"
HYDRA = "PMI_RANK={} PMI_SIZE={} MPI_LOCALRANKID={} MPI_LOCALNRANKS={}"
LAUNCHERS = {
    "Open MPI": OPEN_MPI,
    "Hydra": HYDRA,
    "Hydra with -pmi-port": "PMI_ID={} WORLD_SIZE={} MPI_LOCALRANKID={} MPI_LOCALNRANKS={}",
    "mpirun_rsh": OPEN_MPI.replace("OMPI", "MV2"),
    "PALS": "PALS_RANKID={} PMI_SIZE={} PALS_LOCAL_RANKID={} PMI_LOCAL_SIZE={}",
    "PALS with PMIx": "PALS_RANKID={} WORLD_SIZE={} PALS_LOCAL_RANKID={} PALS_LOCAL_SIZE={}",
}


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.fixture
def within(monkeypatch):
    def set_variables(text):
        for name, value in variables(text).items():
            monkeypatch.setenv(name, value)

    return set_variables


def losses(folder):
    return [line["loss"] for line in read_lines(folder / "metrics.jsonl")]


@pytest.mark.parametrize("outside", ["", BATCH, HELPERS], ids=["alone", "a batch script", "a step of helpers"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_mpirun_gives_the_seat_whatever_started_it(within, launcher, outside):
    within(f"{outside} {LAUNCHERS[launcher].format(6, 8, 2, 4)}")
    assert seat_from_environment() == Seat(6, 8, 2, 4)
    within("RANK=13 WORLD_SIZE=16 LOCAL_RANK=5 LOCAL_WORLD_SIZE=8")
    assert seat_from_environment() == Seat(13, 16, 5, 8)


def test_one_process_under_mpirun_starts_the_ranks_itself(within):
    within(f"{HELPERS} {OPEN_MPI.format(0, 1, 0, 1)}")
    assert seat_from_environment() is None


def test_the_mpi_variables_that_srun_sets_change_nothing(within):
    within("SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 SLURM_PROCID=6 SLURM_LOCALID=2")
    within("PMI_RANK=6 PMI_SIZE=8 PMIX_RANK=6 PALS_RANKID=6")
    assert seat_from_environment() == Seat(6, 8, 2, 4)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=4", "env WORLD_SIZE=N"),
        ("PMI_RANK=0 PMI_SIZE=2", "sets RANK, WORLD_SIZE, LOCAL_RANK"),
        (HYDRA.format("x", 2, 0, 2), "PMI_RANK must be a whole number"),
    ],
)
def test_a_launcher_that_says_too_little_is_refused(within, given, advice):
    within(given)
    with pytest.raises(InputError, match=advice):
        seat_from_environment()


def test_only_one_node_needs_no_address(within):
    within(OPEN_MPI.format(0, 4, 0, 4))
    first, second = (RunConfig.load(None, f"run.dir={name}") for name in ("a", "b"))
    with pytest.raises(InputError, match=r"MPI ranks on several nodes.*env MASTER_ADDR=HOST"):
        meeting_point(first, Seat(0, 8, 0, 4))
    assert meeting_point(first, Seat(0, 4, 0, 4)) == meeting_point(first, Seat(3, 4, 3, 4))
    assert len({meeting_point(second.replace(run={"dir": name}), Seat(0, 4, 0, 4)) for name in "abc"}) > 1
    within("MASTER_ADDR=n1")
    assert meeting_point(first, Seat(0, 8, 0, 4)) == ("n1", 29500)


def test_a_switch_that_mpirun_copied_from_the_first_node_is_not_believed(within):
    within("SLURM_TOPOLOGY_ADDR=spine.leaf.n1")
    assert locate(0, (), None).switches == ("spine", "leaf")
    within(HYDRA.format(6, 8, 2, 4))
    assert locate(0, (), None).switches == ()


@pytest.mark.slow
def test_two_jobs_share_a_machine_on_loopback_and_equal_a_local_launch(tmp_path, words):
    words += ["layout.tp=2", "train.steps=100000", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                Program(*MESHWRIGHT, *words, f"run.dir={tmp_path / name}", env=variables(form.format(n, 2, n, 2)))
            )
            for name, form in (("open", OPEN_MPI), ("hydra", f"{HELPERS} {HYDRA}"))
            for n in (0, 1)
        ]
        ranks[0].wait_until(lambda: min(len(losses(tmp_path / name)) for name in ("open", "hydra")) >= 3)
        sockets = [c for rank in ranks for p in rank.processes() for c in p.net_connections() if c.status == "LISTEN"]
        assert {ipaddress.ip_address(c.laddr.ip).is_loopback for c in sockets} == {True}
        for rank in ranks:
            rank.process.send_signal(signal.SIGUSR1)
        assert "".join(rank.finish().stdout for rank in ranks).count("Trained to step") == 2
    run(*MESHWRIGHT, *words, "train.steps=3")
    assert losses(tmp_path / "open")[:3] == losses(tmp_path / "hydra")[:3] == losses(tmp_path / "run")


@pytest.mark.slow
def test_a_port_that_is_taken_ends_rank_0_so_that_mpirun_ends_the_rest(words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = variables(f"{HYDRA.format(0, 2, 0, 2)} MASTER_PORT={taken.getsockname()[1]}")
        assert "env MASTER_PORT=N" in run(*MESHWRIGHT, *words, env=env, status=-signal.SIGKILL).stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_a_real_mpirun(tmp_path, words):
    lenient = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1"
    done = run("mpirun", "-n", 2, *MESHWRIGHT, *words, "train.steps=2", env=variables(lenient))
    assert done.stdout.count("Trained to step 2") == 1
    assert "Layout on 2 cpu rank(s)" in events(tmp_path / "run", "layout")[0]


@pytest.mark.parametrize(
    ("given", "is_warned"),
    [
        (BATCH, True),
        ("SLURM_JOB_NUM_NODES=4", True),
        ("", False),
        (f"{BATCH} SLURM_JOB_NUM_NODES=1", False),
        (f"{BATCH} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1", False),
        (HELPERS, False),
    ],
    ids=["sbatch", "salloc", "no Slurm", "one node", "srun -N1", "torchrun under srun"],
)
def test_idle_nodes_are_those_that_no_step_chose(within, given, is_warned):
    within(given)
    assert (idle_nodes_warning() is not None) == is_warned


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["local", "torchrun"])
def test_a_batch_script_without_srun_trains_and_is_told_once(tmp_path, words, launcher):
    start = MESHWRIGHT if launcher == "local" else [*torchrun(free_port(), 1, 0, 2), "-m", "meshwright"]
    stderr = run(*start, *words, "train.steps=2", env=variables(BATCH)).stderr
    (message,) = events(tmp_path / "run", "idle_nodes")
    assert "the other nodes are idle" in message
    assert (stderr.count(f"warning: {message}"), len(losses(tmp_path / "run"))) == (1, 2)
