"""The torchelastic agent behind `--nproc`."""

import os
import signal
from collections.abc import Callable
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState

from meshwright.launch.failure import Failure, post_failure, posted_failure
from meshwright.launch.forkserver import end_with_parent, without_main_module
from meshwright.launch.rendezvous import LOOPBACK, LoopbackRendezvous, loopback_interface
from meshwright.launch.seat import Seat

RankMain = Callable[[Seat, dist.Store], None]
_POLL_S = 0.05


def run_locally(context: ForkServerContext, rank_main: RankMain, nproc: int) -> None:
    """Run `rank_main` on `nproc` ranks. If any fails, all are ended and the cause is raised."""
    agent = _Agent(context, rank_main, nproc)
    agent.run()
    if agent.failure:
        raise agent.failure.as_error()


class _Agent(SimpleElasticAgent):
    """Unlike the stock agent, it shows one cause and not every rank's, and it wastes no time on a stuck rank."""

    def __init__(self, context: ForkServerContext, rank_main: RankMain, nproc: int) -> None:
        spec = WorkerSpec(
            "rank", nproc, LoopbackRendezvous(), entrypoint=_rank_process, max_restarts=0, monitor_interval=_POLL_S
        )
        super().__init__(spec)
        self._context, self._rank_main = context, rank_main
        self._processes: list[BaseProcess] = []
        self.failure: Failure | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        size = len(worker_group.workers)
        for rank in range(size):
            arguments = (self._rank_main, Seat(rank, size, rank, size), worker_group.master_port)
            process = self._context.Process(target=_rank_process, args=arguments, name=f"rank {rank}")
            with without_main_module():
                process.start()
            self._processes.append(process)
        return {rank: process.pid for rank, process in enumerate(self._processes)}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        statuses = [process.exitcode for process in self._processes]
        if any(statuses):
            self.failure = self._diagnose(worker_group)
            return RunResult(WorkerState.FAILED)
        if None in statuses:
            return RunResult(WorkerState.HEALTHY)
        return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(range(len(statuses))))

    def _diagnose(self, worker_group: WorkerGroup) -> Failure:
        assert worker_group.store is not None
        if cause := posted_failure(worker_group.store, echo=False):
            return cause
        # A killed rank's neighbours can notice, and exit, a moment before its own status arrives.
        for process in self._processes:
            process.join(_POLL_S / len(self._processes))
        status, rank = min((p.exitcode, rank) for rank, p in enumerate(self._processes) if p.exitcode)
        if status < 0:
            hint = " The kernel does that when memory runs out." if -status == signal.SIGKILL else ""
            return Failure(f"Rank {rank} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}")
        return posted_failure(worker_group.store, echo=True) or Failure(f"Rank {rank} exited with status {status}.")

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        # With one rank gone the others have nothing to save, and a stopped process ignores anything gentler.
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes = []


def _rank_process(rank_main: RankMain, seat: Seat, port: int) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback_interface()
    store = dist.TCPStore(LOOPBACK, port)
    try:
        rank_main(seat, store)
    except Exception as error:
        post_failure(store, error, seat.rank)
        # An orderly exit would wait for collectives that will never finish.
        os._exit(1)
