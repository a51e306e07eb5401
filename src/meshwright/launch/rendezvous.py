"""A rendezvous for one machine. torch's own listens on every interface; this one listens on loopback alone."""

import socket

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

LOOPBACK = "127.0.0.1"


def loopback_interface() -> str:
    return next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))


class LoopbackRendezvous(RendezvousHandler):
    def next_rendezvous(self) -> RendezvousInfo:
        """Each attempt gets a store of its own, so that no key of an earlier one can mislead it."""
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, port))

    def get_backend(self) -> str:
        return "loopback"

    def get_run_id(self) -> str:
        return "meshwright"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """No other node can join, so there is nothing to close."""

    def shutdown(self) -> bool:
        return True
