import os

from meshwright.checkpoint.memory.keeper import listen, serve
from meshwright.errors import InputError
from meshwright.launch.keeping import NAME_VARIABLE


def keep_memory() -> None:
    """Hold one node's checkpoints in memory until this process is ended. The script of `slurm` runs it."""
    if not (name := os.environ.get(NAME_VARIABLE)):
        raise InputError(f"Set {NAME_VARIABLE} to a name of this job's own, here and for the ranks.")
    serve(listen(name), lambda *_: False)
