import os
from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.arguments import Settings, load_settings
from meshwright.errors import InputError


def slurm(
    nodes: Annotated[int, typer.Option(min=1, help="How many nodes to ask for.")],
    settings: Settings = None,
    nproc: Annotated[
        int | None,
        typer.Option(
            "--nproc", "--gpus-per-node", min=1, help="Ranks on each node. By default run.cluster's GPUs, or 8."
        ),
    ] = None,
    time: Annotated[str | None, typer.Option(help="The limit of one allocation, such as 4h or 04:00:00.")] = None,
    notice: Annotated[
        str | None, typer.Option(help="How long before the limit to save. By default 5m, or a quarter of a short job.")
    ] = None,
    partition: Annotated[str | None, typer.Option(help="As for sbatch.")] = None,
    account: Annotated[str | None, typer.Option(help="As for sbatch.")] = None,
    cpus_per_task: Annotated[
        int | None, typer.Option(min=1, help="Cores for each rank. By default the job takes whole nodes.")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="The job's output. By default NAME-JOBID.log.")] = None,
    max_restarts: Annotated[
        int | None, typer.Option(min=0, max=10**6, help="Restarts in a row with no new checkpoint. By default 5.")
    ] = None,
) -> None:
    """Print an sbatch script that trains, saves before the time limit, and requeues itself until the run ends."""
    config = load_settings(settings)
    if pipe := next((word for word in settings or [] if word.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))), None):
        raise InputError(f"{pipe} will be gone when the job starts. Save the settings in a file.")

    from meshwright.launch.failure import DEFAULT_MAX_RESTARTS
    from meshwright.launch.preflight import check_before_queueing
    from meshwright.launch.sbatch import Allocation, batch_script
    from meshwright.trainer.job import run_dir_of

    ranks_per_node, has_gpus = check_before_queueing(config, nodes, nproc)
    allocation = Allocation(nodes, ranks_per_node, has_gpus, cpus_per_task, time, notice, partition, account, log)
    restarts = DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts
    # As bytes, so that a path reads the same in any locale.
    typer.echo(os.fsencode(batch_script(settings or [], run_dir_of(config), allocation, restarts)), nl=False)
