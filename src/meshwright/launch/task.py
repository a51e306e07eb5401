"""The life of one rank in one attempt, whoever started it and whatever its task is."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from meshwright.checkpoint.memory.keeper import KeeperAddress
from meshwright.cluster.hardware import DeviceType
from meshwright.comm.mesh import another_connection, join_world, leave_world
from meshwright.config.settings import RunConfig
from meshwright.config.units import parse_duration
from meshwright.launch.failure import Failure
from meshwright.launch.seat import Seat
from meshwright.launch.signals import stop_requests
from meshwright.ops.device import claim_device
from meshwright.trainer.callback import RankContext
from meshwright.watch.heartbeat import DEFAULT_TIMEOUT_S, Hang
from meshwright.watch.watchdog import Watchdog


def hang_timeout_s(config: RunConfig) -> float:
    return parse_duration(config.run.hang_timeout) if config.run.hang_timeout else DEFAULT_TIMEOUT_S


@dataclass(frozen=True)
class Task:
    work: Callable[[RankContext], str | None]
    """Every rank runs it. What rank 0 returns is the result."""
    device_type: DeviceType
    hang_timeout_s: float
    keeper: KeeperAddress | None

    def run(
        self,
        seat: Seat,
        store: dist.Store,
        give_up: Callable[[Failure], None],
        on_beat: Callable[[], None] = lambda: None,
    ) -> str:
        """The watchdog's thread calls `give_up`, which must end the process, and `on_beat`."""

        def on_hang(hang: Hang) -> None:
            give_up(Failure(hang.message, "hang", tuple(hang.frozen_processes), event_kind="hang"))

        watchdog = Watchdog(
            another_connection(store), seat.rank, seat.world_size, self.hang_timeout_s, on_hang, on_beat
        )
        with stop_requests() as stop_request, watchdog:
            device = claim_device(self.device_type, seat.local_rank, seat.local_ranks)
            join_world(dist.PrefixStore("world", another_connection(store)), seat.rank, seat.world_size, device)
            own_store = another_connection(store)
            result = self.work(RankContext(device, seat.local_ranks, own_store, watchdog, stop_request, self.keeper))
            leave_world()
        return result or ""
