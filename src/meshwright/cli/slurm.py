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
    container_image: Annotated[
        str | None, typer.Option(help="Run the ranks in this image, which must have Meshwright: a file or a name.")
    ] = None,
    container_mounts: Annotated[
        list[str] | None,
        typer.Option(help="HOST, HOST:INSIDE or HOST:INSIDE:ro, with commas between. May be repeated."),
    ] = None,
    container_runtime: Annotated[
        str | None,
        typer.Option(help="pyxis, apptainer or singularity. By default apptainer for a .sif file, else pyxis."),
    ] = None,
    python: Annotated[
        str | None, typer.Option(help="The job's Python. By default this one, or python3 in a container.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(help="One more option for sbatch, as in --sbatch=--qos=high. May be repeated.")
    ] = None,
    srun: Annotated[
        list[str] | None, typer.Option(help="One more option for srun, as in --srun=--label. May be repeated.")
    ] = None,
) -> None:
    """Print an sbatch script that trains, saves before the time limit, and requeues itself until the run ends."""
    config = load_settings(settings)
    if pipe := next((word for word in settings or [] if word.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))), None):
        raise InputError(f"{pipe} will be gone when the job starts. Save the settings in a file.")

    from meshwright.launch.container import describe_container
    from meshwright.launch.failure import DEFAULT_MAX_RESTARTS
    from meshwright.launch.preflight import check_before_queueing
    from meshwright.launch.sbatch import Allocation, Step, batch_script
    from meshwright.launch.slurm_options import read_options
    from meshwright.trainer.job import run_dir_of

    run_dir, more = run_dir_of(config), read_options("sbatch", sbatch or [])
    files = [word for word in settings or [] if os.path.isfile(word)]  # noqa: PTH113
    container = describe_container(container_image, container_runtime, container_mounts or [], run_dir, files)
    step = Step(read_options("srun", srun or []), container, python)
    ranks, has_gpus, keeps_memory = check_before_queueing(config, nodes, nproc, container, bool(container or python))
    allocation = Allocation(nodes, ranks, has_gpus, cpus_per_task, time, notice, partition, account, log, more)
    restarts = DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts
    # As bytes, so that a path reads the same in any locale.
    typer.echo(os.fsencode(batch_script(settings or [], run_dir, allocation, step, restarts, keeps_memory)), nl=False)
