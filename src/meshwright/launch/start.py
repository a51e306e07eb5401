"""Running a job: on ranks that this process starts, or as one rank that torchrun or srun started."""

import functools
from multiprocessing.context import ForkServerContext

import torch.distributed as dist

from meshwright.errors import InputError, ReportedElsewhere
from meshwright.kernels.device import DeviceType, choose_device_type, gpu_count
from meshwright.launch.agent import run_locally
from meshwright.launch.failure import Failure, post_failure
from meshwright.launch.rank import run_rank
from meshwright.launch.seat import Seat, meeting_point
from meshwright.spec.layout import devices_named
from meshwright.spec.settings import RunConfig
from meshwright.trainer.job import resolve_job, run_dir_of
from meshwright.trainer.run_folder import RunFolder

_MOST_LOCAL_RANKS = 256


def start_ranks(config: RunConfig, nproc: int | None, context: ForkServerContext) -> RunFolder:
    device_type = choose_device_type(config.run.device)
    nproc = _count_local_ranks(config, nproc, device_type)
    folder = RunFolder(run_dir_of(config))
    folder.check_free()
    job = resolve_job(config, nproc, device_type)
    folder.create(job.config)
    try:
        run_locally(context, functools.partial(run_rank, job), nproc)
    except Exception as error:
        folder.log_event("failure", "error", str(error), show=False)
        raise
    return folder


def take_seat(config: RunConfig, nproc: int | None, seat: Seat) -> RunFolder:
    if nproc not in (None, seat.local_ranks):
        raise InputError(f"--nproc {nproc} has no effect here: the launcher has started the ranks. Leave it out.")
    device_type = choose_device_type(config.run.device)
    if device_type == "cuda" and gpu_count() > 1:
        _count_local_ranks(config, seat.local_ranks, device_type)
    folder = RunFolder(run_dir_of(config))
    job = resolve_job(config, seat.world_size, device_type)
    host, port = meeting_point()
    store, _, _ = next(dist.rendezvous(f"tcp://{host}:{port}", seat.rank, seat.world_size))
    try:
        if seat.rank == 0:
            folder.check_free()
            folder.create(job.config)
        run_rank(job, seat, store)
    except Exception as error:
        failure = Failure.of(error, seat.rank)
        if not post_failure(store, error, seat.rank):
            raise ReportedElsewhere(failure.message) from error
        if not failure.is_bad_input:
            folder.log_event("failure", "error", failure.message, show=False)
        raise failure.as_error() from error
    return folder


def _count_local_ranks(config: RunConfig, nproc: int | None, device_type: DeviceType) -> int:
    if nproc is None:
        nproc = gpu_count() if device_type == "cuda" else devices_named(config.layout)
    if not 1 <= nproc <= _MOST_LOCAL_RANKS:
        raise InputError(f"One machine runs 1 to {_MOST_LOCAL_RANKS} ranks, not {nproc}. For more, use torchrun.")
    if device_type == "cuda" and nproc > gpu_count():
        raise InputError(f"{nproc} ranks need as many GPUs, and there are {gpu_count()}. Use fewer, or run.device=cpu.")
    return nproc
