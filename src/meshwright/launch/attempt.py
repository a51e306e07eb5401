"""A corner of the store that belongs to this attempt alone.

torchrun keeps one store across restarts, and the addresses that dead ranks left in it would send the new ones astray.
Its restart count cannot tell attempts apart either, because each node counts for itself.
"""

import time
import uuid

import torch.distributed as dist

from meshwright.comm.mesh import TRANSPORT_TIMEOUT
from meshwright.errors import ReportedElsewhere, RunError
from meshwright.launch.failure import posted_failure
from meshwright.launch.seat import Seat

_POLL_S = 0.05


def join_attempt(store: dist.Store, seat: Seat) -> dist.Store:
    """Rank 0 names the attempt, and opens it when every rank has taken its seat in it."""
    deadline = time.monotonic() + TRANSPORT_TIMEOUT.total_seconds()
    current_key = f"attempt/{seat.world_size}"
    if seat.rank == 0:
        store.set(current_key, uuid.uuid4().hex)
    name, seated = b"", False
    while time.monotonic() < deadline:
        if (current := store.get(current_key)) != name:
            name, attempt = current, dist.PrefixStore(current.decode(), store)
            # A seat that is taken was this rank's predecessor's, so that attempt is an old one.
            if seated := attempt.add(f"seat/{seat.rank}", 1) == 1:
                attempt.add("seated", 1)
        if seat.rank == 0 and attempt.add("seated", 0) == seat.world_size:
            attempt.set("open", "yes")
        if seated and attempt.check(["open"]):
            return attempt
        time.sleep(max(_POLL_S, seat.world_size / 8192))
    raise RunError(f"Not all {seat.world_size} ranks arrived within {TRANSPORT_TIMEOUT}. See the other nodes' logs.")


def wait_for(store: dist.Store, key: str) -> bytes:
    """The key's value, unless the attempt fails first."""
    deadline, pause_s = time.monotonic() + TRANSPORT_TIMEOUT.total_seconds(), 0.001
    while not store.check([key]):
        if failure := posted_failure(store):
            raise ReportedElsewhere(failure.message)
        if time.monotonic() > deadline:
            raise RunError(
                f"Another rank has not given its {key} within {TRANSPORT_TIMEOUT}. See the other nodes' logs."
            )
        time.sleep(pause_s)
        pause_s = min(1.0, pause_s * 1.2)
    return store.get(key)
