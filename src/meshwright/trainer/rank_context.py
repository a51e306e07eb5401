"""What the launcher gives a rank for one attempt."""

from dataclasses import dataclass
from threading import Event

import torch
import torch.distributed as dist

from meshwright.watch.watchdog import Watchdog


@dataclass(frozen=True)
class RankContext:
    device: torch.device
    local_ranks: int
    store: dist.Store
    watchdog: Watchdog
    stop_request: Event
