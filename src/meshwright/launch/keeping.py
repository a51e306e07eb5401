"""Which process holds a node's memory tier, where another launcher has started the ranks."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import xxhash

from meshwright.checkpoint.memory.keeper import KeeperAddress, process_start
from meshwright.config.settings import RunConfig

NAME_VARIABLE = "MESHWRIGHT_KEEPER"
"""The batch script names the keeper that it starts on each node."""
# Ranks that were started by hand have no launcher whose end is the job's.
_IDLE_LIMIT_S = 600.0


def keeper_of_this_rank(config: RunConfig) -> KeeperAddress | None:
    """None where nothing outlives a rank: under mpirun, and in a step of srun."""
    if name := os.environ.get(NAME_VARIABLE):
        return KeeperAddress(name)
    if sys.platform != "linux" or "RANK" not in os.environ:
        return None
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun and os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0" and config.checkpoint.memory is not True:
        return None
    launcher = _first_ancestor_without("TORCHELASTIC_RESTART_COUNT" if under_torchrun else "RANK")
    job = ascii((launcher, process_start(launcher), str(Path.cwd()), config.run.dir, config.model.name))
    address = KeeperAddress(xxhash.xxh3_128_hexdigest(job.encode()), launcher)
    return (address if under_torchrun else address._replace(idle_limit_s=_IDLE_LIMIT_S)) if launcher else None


def _first_ancestor_without(variable: str) -> int:
    """A rank may have been started through a script, which ends with it."""
    pid = os.getppid()
    with suppress(OSError):
        while f"\0{variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid
