"""Running a job on ranks that this process starts."""

import functools
from multiprocessing.context import ForkServerContext

from meshwright.errors import InputError
from meshwright.kernels.device import choose_device_type, gpu_count
from meshwright.launch.agent import run_locally
from meshwright.launch.failure import Failure
from meshwright.launch.rank import run_rank
from meshwright.launch.restarts import DEFAULT_MAX_RESTARTS, RestartPolicy
from meshwright.spec.cluster import DeviceType
from meshwright.spec.layout import devices_named
from meshwright.spec.settings import RunConfig
from meshwright.trainer.compatibility import has_work_left
from meshwright.trainer.job import resolve_job, run_dir_of
from meshwright.trainer.run_folder import RunFolder

_MOST_LOCAL_RANKS = 256


def start_ranks(config: RunConfig, nproc: int | None, context: ForkServerContext) -> RunFolder:
    device_type = choose_device_type(config.run.device)
    nproc = count_local_ranks(config, nproc, device_type)
    folder = RunFolder(run_dir_of(config))
    folder.check_usable()
    job = resolve_job(config, nproc, device_type)
    with folder.claimed():
        max_restarts = DEFAULT_MAX_RESTARTS if config.run.max_restarts is None else config.run.max_restarts
        policy = RestartPolicy(max_restarts, lambda: max(folder.shelf.steps(), default=0))

        def on_failure(failure: Failure) -> Failure | None:
            if failure.kind != "bad input":
                folder.events.cut()
                folder.log_event(failure.event_kind, "error", failure.message, show=False)
            return policy.refusal(failure)

        if has_work_left(job, folder):
            run_locally(context, functools.partial(run_rank, job), nproc, job.hang_timeout_s, on_failure)
    return folder


def count_local_ranks(config: RunConfig, nproc: int | None, device_type: DeviceType) -> int:
    if nproc is None:
        nproc = gpu_count() if device_type == "cuda" else devices_named(config.layout)
    if not 1 <= nproc <= _MOST_LOCAL_RANKS:
        raise InputError(f"One machine runs 1 to {_MOST_LOCAL_RANKS} ranks, not {nproc}. For more, use torchrun.")
    if device_type == "cuda" and nproc > gpu_count():
        raise InputError(f"{nproc} ranks need as many GPUs, and there are {gpu_count()}. Use fewer, or run.device=cpu.")
    return nproc
