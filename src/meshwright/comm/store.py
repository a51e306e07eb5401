"""The key-value store through which ranks meet, and say what must not go through a process group."""

from datetime import timedelta

import torch.distributed as dist

TRANSPORT_TIMEOUT = timedelta(hours=1)
"""Of the store and of every group. It is the watchdog that tells a hang from a wait, and long before this."""


def another_connection(store: dist.Store) -> dist.Store:
    """For another thread: a blocking call holds its whole connection."""
    return store.clone()  # type: ignore[attr-defined, no-any-return]
