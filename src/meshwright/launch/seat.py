"""A process's place in a job that another launcher started: torchrun, or srun."""

import os
from typing import NamedTuple

from meshwright.errors import InputError


class Seat(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_ranks: int


def seat_from_environment() -> Seat | None:
    """None for a process that is to start the ranks itself."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        local_rank = _number("LOCAL_RANK", 0)
        return Seat(_number("RANK"), _number("WORLD_SIZE"), local_rank, _number("LOCAL_WORLD_SIZE", local_rank + 1))
    # A batch script has SLURM_PROCID too, and so has an interactive shell. Only a step of several tasks is a job.
    if (tasks := _number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        per_node = -(-tasks // _number("SLURM_STEP_NUM_NODES", 1))
        return Seat(_number("SLURM_PROCID"), tasks, _number("SLURM_LOCALID"), per_node)
    return None


def meeting_point() -> tuple[str, int]:
    if not os.environ.get("MASTER_ADDR"):
        raise InputError("MASTER_ADDR is not set. Set it to the host of rank 0, and MASTER_PORT to a free port there.")
    return os.environ["MASTER_ADDR"], _number("MASTER_PORT", 29500)


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f"The launcher's variable {name} must be a whole number, and is {os.environ.get(name)!r}.")
    return int(text)
