"""A node's keeper: the process that holds the memory tier's files open while ranks come and go.

They are anonymous files (memfd), so the kernel frees them with their last holder, however that ends, and the size of
/dev/shm does not limit them. Ranks get their descriptors over a Unix socket. This file also runs as a script, and so
imports only the standard library.
"""

import errno
import json
import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

_POLL_S, _MESSAGE_BYTES = 0.2, 2**16
# A keeper that a batch script starts, beside the ranks, may be the slower to start.
_START_S = 30.0


class KeeperAddress(NamedTuple):
    name: str
    launcher: int | None = None
    """The process that it is to end with, where the ranks have to start it."""
    idle_limit_s: float = float("inf")
    """How long it then lasts without a rank."""


def process_start(pid: int) -> str | None:
    """What tells a process from a later one with its id. None once it has ended."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return None if state == "Z" else fields[18]
    return None


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _abstract(name: str) -> str:
    """An address that is no file, and so leaves nothing behind."""
    return f"\0meshwright-{os.getuid()}-{name}"


def _is_this_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


def listen(name: str) -> socket.socket:
    listener = _new_socket()
    try:
        listener.bind(_abstract(name))
    except OSError:
        listener.close()
        raise
    listener.listen(socket.SOMAXCONN)
    return listener


def serve(listener: socket.socket, is_over: Callable[[float, int], bool], waits_for_ranks: bool = True) -> None:
    """`is_over` is given the seconds since a rank was last connected, and the number of files.

    A rank that is still connected may be saving its last step, and would fail without it.
    """
    files: dict[str, int] = {}
    identity, used_at = uuid.uuid4().hex, time.monotonic()
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while (waits_for_ranks and len(selector.get_map()) > 1) or not is_over(time.monotonic() - used_at, len(files)):
            for key, _ in selector.select(_POLL_S):
                ready = cast(socket.socket, key.fileobj)
                if ready is listener:
                    selector.register(listener.accept()[0], selectors.EVENT_READ)
                elif not _answer(ready, files, identity):
                    selector.unregister(ready)
                    ready.close()
            used_at = time.monotonic() if len(selector.get_map()) > 1 else used_at
        for key in selector.get_map().values():
            cast(socket.socket, key.fileobj).close()
    for descriptor in files.values():
        os.close(descriptor)


def _answer(rank: socket.socket, files: dict[str, int], identity: str) -> bool:
    """Returns whether the rank is still there."""
    with suppress(OSError):
        if _is_this_user(rank) and (request := rank.recv(_MESSAGE_BYTES)):
            wanted, dropped = json.loads(request)
            for name in files.keys() & dropped:
                os.close(files.pop(name))
            if wanted and wanted not in files:
                files[wanted] = os.memfd_create(f"meshwright-{wanted}")
            sizes = {name: os.fstat(descriptor).st_size for name, descriptor in files.items()}
            socket.send_fds(rank, [json.dumps([identity, sizes]).encode()], [files[wanted]] if wanted else [])
            return True
    return False


@contextmanager
def keeping_here() -> Iterator[KeeperAddress | None]:
    """For a launcher of our own, a thread is the keeper. Only Linux has one."""
    if sys.platform != "linux":
        yield None
        return
    name, done = uuid.uuid4().hex, threading.Event()
    thread = threading.Thread(
        target=serve, args=(listen(name), lambda *_: done.is_set(), False), name="keeper", daemon=True
    )
    thread.start()
    try:
        yield KeeperAddress(name)
    finally:
        done.set()
        with suppress(OSError), _new_socket() as nudge:
            nudge.connect(_abstract(name))
        thread.join()


def _start(address: KeeperAddress) -> None:
    """Unless another rank has. It gets a session of its own, for torchrun ends a rank's whole process group."""
    try:
        listener = listen(address.name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return
    with listener:
        words = map(str, (__file__, listener.fileno(), address.launcher, address.idle_limit_s))
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [sys.executable, "-I", "-S", *words]
        subprocess.run(command, pass_fds=[listener.fileno()], start_new_session=True, cwd="/", check=True, **quiet)


class Keeper:
    """A rank's connection to it, for any thread."""

    def __init__(self, address: KeeperAddress) -> None:
        """Raises OSError if there is none."""
        self._turn, deadline = threading.Lock(), time.monotonic() + _START_S
        while True:
            self._socket = _new_socket()
            try:
                self._socket.connect(_abstract(address.name))
                if not _is_this_user(self._socket):
                    raise PermissionError(errno.EACCES, "another user's process has the address of its keeper")
                self.identity: str = self._ask()[0]
                """Ranks that share it lose their copies together."""
                return
            except ConnectionError as error:
                self._socket.close()
                if time.monotonic() > deadline:
                    raise OSError(error.errno, "the keeper of its memory does not answer") from None
            if address.launcher:
                _start(address)
            time.sleep(0.01)

    def sizes(self) -> dict[str, int]:
        """Of its files, by name."""
        return dict(self._ask()[1])

    @contextmanager
    def opened(self, name: str) -> Iterator[int]:
        """The descriptor of a file, which is made if it is new. Its position is shared with all who have it open."""
        [descriptor] = self._ask(name)[2]
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def drop(self, names: list[str]) -> None:
        self._ask(dropped=names)

    def close(self) -> None:
        self._socket.close()

    def _ask(self, wanted: str | None = None, dropped: list[str] | None = None) -> tuple[Any, ...]:
        answer = b""
        with self._turn, suppress(ConnectionError):
            self._socket.send(json.dumps([wanted, dropped or []]).encode())
            answer, descriptors, *_ = socket.recv_fds(self._socket, _MESSAGE_BYTES, 1)
        if not answer:
            raise OSError(errno.EPIPE, "the keeper of this node's memory has ended")
        return *json.loads(answer), descriptors


def _main(descriptor: str, launcher: str, idle_limit_s: str) -> None:
    # No child of the rank, so that nothing which ends that one's family ends it.
    if os.fork():
        return
    # A scheduler sends these to every process of a job.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    began = process_start(int(launcher))

    def is_over(idle_s: float, files: int) -> bool:
        has_launcher = began is not None and process_start(int(launcher)) == began
        return not has_launcher or idle_s > (float(idle_limit_s) if files else 5 * _POLL_S)

    serve(socket.socket(fileno=int(descriptor)), is_over)


if __name__ == "__main__":
    _main(*sys.argv[1:])
