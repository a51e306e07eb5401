import os

from meshwright.checkpoint.memory.keeper import listen, serve
from meshwright.errors import InputError
from meshwright.launch.keeping import NAME_VARIABLE
from meshwright.launch.signals import stop_requests


def keep_memory() -> None:
    """Hold a node's checkpoints in memory, for the script of `slurm`, until it is stopped and the ranks have gone."""
    if not (name := os.environ.get(NAME_VARIABLE)):
        raise InputError(f"Set {NAME_VARIABLE} to a name of this job's own, here and for the ranks.")
    with stop_requests() as stop:
        serve(listen(name), lambda *_: stop.is_set())
