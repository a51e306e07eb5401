"""The life of one rank in one attempt, whoever started it."""

from collections.abc import Callable
from threading import Event

import torch.distributed as dist

from meshwright.comm.mesh import join_world, leave_world
from meshwright.comm.store import another_connection
from meshwright.kernels.device import claim_device, make_deterministic
from meshwright.launch.failure import Failure
from meshwright.launch.seat import Seat
from meshwright.launch.signals import on_stop_signals
from meshwright.trainer.job import Job
from meshwright.trainer.loop import Loop, RankContext
from meshwright.watch.diagnosis import Hang
from meshwright.watch.watchdog import Watchdog


def run_rank(
    job: Job,
    seat: Seat,
    store: dist.Store,
    give_up: Callable[[Failure], None],
    on_beat: Callable[[], None] = lambda: None,
) -> None:
    """The watchdog's thread calls `give_up`, which must end the process, and `on_beat`."""

    def on_hang(hang: Hang) -> None:
        give_up(Failure(hang.message, "hang", tuple(hang.frozen_processes)))

    stop_request = Event()
    watchdog = Watchdog(another_connection(store), seat.rank, seat.world_size, job.hang_timeout_s, on_hang, on_beat)
    with on_stop_signals(lambda _: stop_request.set()), watchdog:
        if job.config.train.deterministic:
            make_deterministic(job.device_type)
        device = claim_device(job.device_type, seat.local_rank, seat.local_ranks)
        join_world(dist.PrefixStore("world", another_connection(store)), seat.rank, seat.world_size, device)
        Loop(job, RankContext(device, seat.local_ranks, another_connection(store), watchdog, stop_request)).run()
        leave_world()
