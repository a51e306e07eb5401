"""Copies between nodes. Every rank serves its node's slots over TCP, to those who know the attempt's secret.

A thread cannot use the job's process groups beside the step's collectives, and these bytes are in host memory anyway.
"""

import hmac
import ipaddress
import json
import mmap
import os
import socket
import socketserver
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from meshwright.checkpoint.memory.slots import Receipt, Slots

Address = tuple[str, int]
SECRET_BYTES = 32
# The watchdog notices a frozen peer long before.
_TIMEOUT_S = 600.0
_GREETING_S = 30.0


def choose_peers(nodes: Sequence[str]) -> list[int | None]:
    """For each rank, given each one's node, the rank that keeps its second copy.

    Ranks are numbered nearest first, so the node halfway round is the least likely to share a switch or a rack.
    """
    members: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        members.setdefault(node, []).append(rank)
    groups = list(members.values())
    peers: list[int | None] = [None] * len(nodes)
    for number, ranks in enumerate(groups) if len(groups) > 1 else ():
        far = groups[(number + len(groups) // 2) % len(groups)]
        for index, rank in enumerate(ranks):
            peers[rank] = far[index % len(far)]
    return peers


class PeerServer(socketserver.ThreadingTCPServer):
    """It listens on the network that leads to the job's store."""

    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, slots: Slots, secret: bytes) -> None:
        self.slots, self.secret, master = slots, secret, os.environ.get("MASTER_ADDR", "localhost")
        self.address_family, *_, target = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(self.address_family, socket.SOCK_DGRAM) as probe:
            # This sends nothing. It picks the route.
            probe.connect(target)
            own = probe.getsockname()[0]
        # A host may know its own name as a loopback address, by which no other reaches it.
        is_own_name = ipaddress.ip_address(own).is_loopback and master not in ("localhost", target[0])
        super().__init__(("" if is_own_name else own, 0), _Serving)
        self.address: Address = master if is_own_name else own, self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, args=(0.1,), name="memory peers", daemon=True).start()


class _Serving(socketserver.StreamRequestHandler):
    server: PeerServer
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # A peer that dies is its launcher's to report.
        with suppress(OSError):
            if hmac.compare_digest(self.rfile.read(SECRET_BYTES), self.server.secret):
                self.wfile.write(b".")
                while (line := self.rfile.readline()).endswith(b"\n"):
                    self._answer(json.loads(line), self.server.slots)

    def _answer(self, request: dict[str, Any], slots: Slots) -> None:
        if "read" in request:
            span = range(*request["span"])
            self.wfile.write(slots.read(request["read"], span).ljust(len(span), b"\0"))
            return
        receipt = Receipt.model_validate(request)
        if self.rfile.readinto(slots.pages(receipt.slot, receipt.file.size)) == receipt.file.size:
            slots.commit(receipt)
            self.wfile.write(b".")


class Peer:
    """A connection to another node's slots. Its methods raise OSError."""

    def __init__(self, address: Address, secret: bytes) -> None:
        self._socket = socket.create_connection(address, _GREETING_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(secret)
        self._answers = self._socket.makefile("rb")
        try:
            self._receive(1)
        except OSError:
            self.close()
            raise
        self._socket.settimeout(_TIMEOUT_S)

    def put(self, receipt: Receipt, pages: mmap.mmap) -> None:
        """It returns when the copy is complete."""
        self._socket.sendall(receipt.model_dump_json().encode() + b"\n")
        # In pieces, for the time limit holds for a whole call.
        with memoryview(pages) as content:
            for start in range(0, len(content), 2**28):
                self._socket.sendall(content[start : start + 2**28])
        self._receive(1)

    def read(self, name: str, span: range) -> bytes:
        self._socket.sendall(json.dumps({"read": name, "span": [span.start, span.stop]}).encode() + b"\n")
        return self._receive(len(span))

    def close(self) -> None:
        self._answers.close()
        self._socket.close()

    def _receive(self, size: int) -> bytes:
        if len(answer := self._answers.read(size)) < size:
            raise ConnectionResetError(None, "the other node has hung up")
        return answer
