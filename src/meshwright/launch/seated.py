"""Running a job as one of the ranks that torchrun or srun started."""

import json
import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch.distributed as dist
import xxhash

from meshwright.comm.store import TRANSPORT_TIMEOUT, another_connection
from meshwright.errors import InputError, ReportedElsewhere
from meshwright.kernels.device import choose_device_type, gpu_count
from meshwright.launch.attempt import join_attempt
from meshwright.launch.failure import Failure, post_failure, posted_failure
from meshwright.launch.local import count_local_ranks
from meshwright.launch.rank import run_rank
from meshwright.launch.seat import Seat, meeting_point
from meshwright.notices import tell
from meshwright.spec.settings import RunConfig
from meshwright.trainer.compatibility import has_work_left
from meshwright.trainer.job import Job, resolve_job
from meshwright.trainer.run_folder import RunFolder
from meshwright.watch.watchdog import this_process

_TIME_TO_UNWIND_S = 2.0


def take_seat(config: RunConfig, nproc: int | None, seat: Seat) -> RunFolder:
    if nproc not in (None, seat.local_ranks):
        raise InputError(f"--nproc {nproc} has no effect here: the launcher has started the ranks. Leave it out.")
    if config.run.max_restarts is not None:
        raise InputError("run.max_restarts has no effect under another launcher. Use torchrun's --max-restarts.")
    device_type = choose_device_type(config.run.device)
    if device_type == "cuda" and gpu_count() > 1:
        count_local_ranks(config, seat.local_ranks, device_type)
    job = resolve_job(config, seat.world_size, device_type)
    host, port = meeting_point()
    store, _, _ = next(dist.rendezvous(f"tcp://{host}:{port}", seat.rank, seat.world_size, timeout=TRANSPORT_TIMEOUT))
    job_name = os.environ.get("TORCHELASTIC_RUN_ID", "") + job.config.to_toml()
    _SeatedRank(job, seat, dist.PrefixStore(xxhash.xxh3_64_hexdigest(job_name.encode()), store)).run()
    return RunFolder(job.run_dir)


class _SeatedRank:
    def __init__(self, job: Job, seat: Seat, job_store: dist.Store) -> None:
        self._job, self._seat, self._job_store, self._folder = job, seat, job_store, RunFolder(job.run_dir)
        # torchrun restarts whatever fails. An attempt that would only fail again ends before it does any work.
        if job_store.check(["lasting failure"]):
            message = Failure.from_json(job_store.get("lasting failure")).message
            raise ReportedElsewhere(message)
        self._store = join_attempt(job_store, seat)
        self._watch_store = another_connection(self._store)
        self._may_write = False
        self._failure_seen_at: float | None = None

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                if self._seat.rank == 0:
                    stack.enter_context(self._folder.claimed())
                    self._store.set("verdict", "train" if has_work_left(self._job, self._folder) else "done")
                verdict = self._hear_verdict()
                if verdict == b"train":
                    self._may_write = True
                    run_rank(self._job, self._seat, self._store, self._give_up, self._leave_if_others_failed)
                elif verdict == b"refused":
                    raise ReportedElsewhere("Rank 0 has refused the run's folder.")
        except ReportedElsewhere:
            raise
        except Exception as error:
            failure = Failure.of(error, self._seat.rank)
            is_first = self._report(failure)
            raise (failure.as_error() if is_first else ReportedElsewhere(failure.message)) from error

    def _hear_verdict(self) -> bytes:
        verdict = self._store.get("verdict")
        # Under srun the store lives in rank 0, which must not leave before the others have heard.
        if self._store.add("heard", 1) == self._seat.world_size:
            self._store.set("all heard", "yes")
        if verdict == b"done" and self._seat.rank == 0:
            self._store.wait(["all heard"])
        return bytes(verdict)

    def _report(self, failure: Failure) -> bool:
        is_first = post_failure(self._watch_store, failure, self._seat.rank)
        with suppress(dist.DistError):
            self._watch_store.compare_set("verdict", "", "refused")
            if is_first and failure.would_recur:
                self._job_store.set("lasting failure", json.dumps(failure))
        if is_first and self._may_write and failure.kind != "bad input":
            self._folder.log_event(failure.event_kind, "error", failure.message, show=False)
        return is_first

    def _give_up(self, failure: Failure) -> None:
        if self._report(failure):
            tell(f"error: {failure.message}")
        _end_frozen_siblings(failure)
        os._exit(1)

    def _leave_if_others_failed(self) -> None:
        """NCCL would wait for a dead peer until its timeout, and this node's launcher with it."""
        if failure := posted_failure(self._watch_store):
            _end_frozen_siblings(failure)
            self._failure_seen_at = self._failure_seen_at or time.monotonic()
            if time.monotonic() - self._failure_seen_at > _TIME_TO_UNWIND_S:
                os._exit(1)


def _end_frozen_siblings(failure: Failure) -> None:
    """A stopped process ignores torchrun's SIGTERM, which would cost another 30 s."""
    host, parent, _ = this_process()
    for frozen_host, frozen_parent, pid in failure.frozen_processes:
        with suppress(OSError):
            # The id may have been reused, or belong to another container. It must still be our launcher's child.
            if (frozen_host, frozen_parent) == (host, parent) and f"PPid:\t{parent}\n" in _status_of(pid):
                os.kill(pid, signal.SIGKILL)


def _status_of(pid: int) -> str:
    return Path(f"/proc/{pid}/status").read_text(errors="replace")
