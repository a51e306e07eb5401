"""A process's place in a job that another launcher started: torchrun, mpirun, or srun."""

import os
from typing import NamedTuple

from meshwright.errors import InputError, RunError


class Seat(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_ranks: int


class NotMet(RunError):
    """This rank could not reach the others, so they do not hear of its failure."""


class _Names(NamedTuple):
    """The variables in which one family of mpirun gives a seat. Of several, the first that is set counts."""

    local_rank: str
    rank: tuple[str, ...]
    world_size: tuple[str, ...]
    local_ranks: tuple[str, ...]


# A family is known by its local rank, because srun sets PMI_RANK, PMIX_RANK and PALS_RANKID too.
_MPI_FAMILIES = (
    *(
        _Names(f"{world}_LOCAL_RANK", (f"{world}_RANK",), (f"{world}_SIZE",), (f"{world}_LOCAL_SIZE",))
        for world in ("OMPI_COMM_WORLD", "MV2_COMM_WORLD")
    ),
    # Hydra, which MPICH, Intel MPI and MVAPICH share.
    _Names("MPI_LOCALRANKID", ("PMI_RANK", "PMI_ID", "PMIX_RANK"), ("PMI_SIZE",), ("MPI_LOCALNRANKS",)),
    _Names("PALS_LOCAL_RANKID", ("PALS_RANKID",), ("PMI_SIZE",), ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")),
)


def seat_from_environment() -> Seat | None:
    """None for a process that is to start the ranks itself.

    A launcher passes on the variables of the one that started it, so the innermost is asked first.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        local_rank = _number("LOCAL_RANK", 0)
        return Seat(_number("RANK"), _number("WORLD_SIZE"), local_rank, _number("LOCAL_WORLD_SIZE", local_rank + 1))
    if names := _mpi_family():
        return _seat_under_mpirun(names)
    # A batch script has SLURM_PROCID too, and so has an interactive shell. Only a step of several tasks is a job.
    if (tasks := _number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        per_node = -(-tasks // _number("SLURM_STEP_NUM_NODES", 1))
        return Seat(_number("SLURM_PROCID"), tasks, _number("SLURM_LOCALID"), per_node)
    if _number("PMI_SIZE", 1) > 1 or _number("PMIX_RANK", 0) > 0:
        raise InputError(
            "An MPI launcher started this process, and does not give its place on its node. Start each process "
            "through a script that sets RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR, or start torchrun once a node."
        )
    return None


def is_under_mpirun() -> bool:
    return _mpi_family() is not None


def _mpi_family() -> _Names | None:
    return next((names for names in _MPI_FAMILIES if names.local_rank in os.environ), None)


def _seat_under_mpirun(names: _Names) -> Seat | None:
    size = _first_set(*names.world_size, "WORLD_SIZE")
    if size not in os.environ:
        raise InputError(
            "This MPI launcher does not say how many ranks it started. Put `env WORLD_SIZE=N` before `meshwright` "
            "in its command, with the N of its -n."
        )
    if _number(size) == 1:
        return None
    local_rank = _number(names.local_rank)
    local_ranks = _number(_first_set(*names.local_ranks), local_rank + 1)
    return Seat(_number(_first_set(*names.rank)), _number(size), local_rank, local_ranks)


def _first_set(*names: str) -> str:
    return next((name for name in names if name in os.environ), names[0])


def master_port(default: int) -> int:
    return _number("MASTER_PORT", default)


def idle_nodes_warning() -> str | None:
    """For a job on one node. Inside a step there is none: whoever started that has chosen its nodes."""
    nodes = _number("SLURM_JOB_NUM_NODES", 1)
    if nodes == 1 or "SLURM_STEP_NUM_TASKS" in os.environ:
        return None
    return (
        f"Slurm gave this job {nodes} nodes and its ranks are all on one, so the other nodes are idle: srun did not "
        "start the command. Ask Slurm for one task for each GPU (--ntasks-per-node), and run "
        "`MASTER_ADDR=$(scontrol show hostnames | head -n 1) srun meshwright ...`, without --nproc or torchrun. "
        "`meshwright slurm` prints such a script."
    )


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f"The launcher's variable {name} must be a whole number, and is {os.environ.get(name)!r}.")
    return int(text)
