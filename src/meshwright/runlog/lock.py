"""Who may write a run's folder: the job whose token is in the lock file.

flock keeps a second job out, and the kernel drops it with its process. Where the file system has no flock, the file's
time of modification is a lease. In an object store the lease is taken and renewed by conditional puts. In each case the
token decides, so a job whose folder was removed or taken over stops.
"""

import fcntl
import itertools
import os
import socket
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meshwright.errors import FolderLost, InputError, StorageFault
from meshwright.storage.files import FRESH_EVERY_S, NO_FLOCK, Place, kept_fresh, repeating
from meshwright.storage.objects import ObjectPath, ObjectStat

NAME = ".meshwright.lock"
LEASE_S = 8 * FRESH_EVERY_S
# A job that was killed a moment ago may not be quite gone.
_FLOCK_WAIT_S, _POLL_S = 2.0, 0.05
_LEASE_POLL_S = 0.5


def flock(descriptor: int, operation: int) -> bool:
    """Returns whether the file system has such locks."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return False
    return True


class _Lock(ABC):
    def __init__(self, path: Place) -> None:
        self.path = path

    @abstractmethod
    def _holder(self) -> tuple[str, float]:
        """The token, and when it was last renewed."""

    def check(self, token: str, or_released: bool = False) -> None:
        try:
            holder = self._holder()[0]
        except FileNotFoundError:
            raise FolderLost(f"{self.path.parent}, or its {NAME}, was removed or moved, so this job stops.") from None
        if holder != token and (holder or not or_released):
            raise FolderLost(f"Another job has taken over {self.path.parent}, so this one stops.")

    def _in_use(self) -> InputError:
        return InputError(f"run.dir={self.path.parent} is in use by another job. Stop it, or choose another.")


class RunLock(_Lock):
    path: Path

    @contextmanager
    def held(self) -> Iterator[str]:
        """Yields the token. The file is left empty, with the times that it had."""
        token = _new_token(socket.gethostname())
        with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            if not self._wait_until_free(file.fileno()):
                raise self._in_use()
            found = os.fstat(file.fileno())
            file.truncate(file.write(token.encode()))
            os.fsync(file.fileno())
            try:
                with kept_fresh(self.path):
                    yield token
            finally:
                with suppress(OSError):
                    if self._holder()[0] == token:
                        file.truncate(0)
                        os.utime(self.path, ns=(found.st_atime_ns, found.st_mtime_ns))

    def silent_for_s(self) -> float | None:
        """How long ago the job that holds it last gave a sign of life, or None if no job does."""
        try:
            holder, renewed_at = self._holder()
            with self.path.open("rb") as file:
                # A job that is starting waits longer than this is held.
                flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            # An earlier release writes no token and renews nothing.
            return max(0.0, time.time() - renewed_at) if holder else 0.0
        except OSError:
            return None
        # Some mounts have no flock, and on some it does not reach beyond one host.
        return _silence_s(holder, renewed_at, socket.gethostname())

    def _wait_until_free(self, descriptor: int) -> bool:
        deadline = time.monotonic() + _FLOCK_WAIT_S
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) or self._lease_runs_out()
            time.sleep(_POLL_S)
        return False

    def _lease_runs_out(self) -> bool:
        """By watching, for the clocks of two hosts may differ."""
        deadline, first = time.monotonic() + LEASE_S, self._holder()
        while _may_live((now := self._holder())[0], socket.gethostname()) and time.monotonic() < deadline:
            if now != first:
                return False
            time.sleep(_POLL_S)
        return True

    def _holder(self) -> tuple[str, float]:
        # Opening the file makes NFS ask its server.
        with self.path.open("rb", buffering=0) as file:
            return file.read().decode(errors="replace"), os.fstat(file.fileno()).st_mtime


class RunLease(_Lock):
    """The object holds the token and, on a second line, a count that gives each renewal another ETag."""

    path: ObjectPath

    @contextmanager
    def held(self) -> Iterator[str]:
        """Yields the token. The object is left empty."""
        token, renewals, turn = _new_token(_process_table()), itertools.count(1), threading.Lock()
        try:
            self.path.swap(token.encode(), self._wait_until_free())
        except FileExistsError:
            raise self._in_use() from None

        def replace_ours(content: str) -> None:
            # Read first, for MinIO lets a conditional put bring back an object that was removed.
            with turn:
                held, seen = self.path.read_with_stat()
                if _token_in(held) == token:
                    self.path.swap(content.encode(), seen)

        try:
            with repeating(lambda: replace_ours(f"{token}\n{next(renewals)}")):
                yield token
        finally:
            with suppress(OSError, StorageFault):
                replace_ours("")

    def silent_for_s(self) -> float | None:
        """As of a lock."""
        with suppress(FileNotFoundError):
            return _silence_s(*self._holder(), _process_table())
        return None

    def _wait_until_free(self) -> ObjectStat | None:
        """By watching. Time in which the store did not answer does not count, for the holder could not renew either."""
        try:
            first = self.path.read_with_stat()[0]
        except FileNotFoundError:
            return None
        for _ in range(round(LEASE_S / _LEASE_POLL_S)):
            held, seen = self.path.read_with_stat()
            if not _may_live(_token_in(held), _process_table()):
                break
            if held != first:
                raise self._in_use()
            time.sleep(_LEASE_POLL_S)
        return seen

    def _holder(self) -> tuple[str, float]:
        held, seen = self.path.read_with_stat()
        return _token_in(held), seen.st_mtime


def _new_token(here: str) -> str:
    return f"{uuid.uuid4().hex} {os.getpid()} {here}"


def _process_table() -> str:
    """Where this process's id means something. No flock protects a container or a clone with another's host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()


def _token_in(lease: bytes) -> str:
    return lease.decode(errors="replace").partition("\n")[0]


def _silence_s(holder: str, renewed_at: float, here: str) -> float | None:
    silent_s = time.time() - renewed_at
    return max(0.0, silent_s) if _may_live(holder, here) and silent_s < LEASE_S else None


def _may_live(token: str, here: str) -> bool:
    match token.split():
        case [_, pid, host] if host == here:
            return Path("/proc", pid).exists() or not Path("/proc/self").exists()
    return bool(token)
