"""Who may write a run's folder: the job whose token is in the lock file.

flock keeps a second job out, and the kernel drops it with its process. Where the file system has no flock, the file's
time of modification is a lease. Either way the token decides, so a job whose folder was removed or taken over stops.
"""

import fcntl
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import FolderLost, InputError
from meshwright.storage.files import FRESH_EVERY_S, NO_FLOCK, kept_fresh

NAME = ".meshwright.lock"
LEASE_S = 8 * FRESH_EVERY_S
# A job that was killed a moment ago may not be quite gone.
_FLOCK_WAIT_S, _POLL_S = 2.0, 0.05


def flock(descriptor: int, operation: int) -> bool:
    """Returns whether the file system has such locks."""
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return False
    return True


@dataclass(frozen=True)
class RunLock:
    path: Path

    @contextmanager
    def held(self) -> Iterator[str]:
        """Yields the token. The file is left empty, with the times that it had."""
        token = f"{uuid.uuid4().hex} {os.getpid()} {socket.gethostname()}"
        with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            if not self._wait_until_free(file.fileno()):
                raise InputError(f"run.dir={self.path.parent} is in use by another job. Stop it, or choose another.")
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

    def check(self, token: str, or_released: bool = False) -> None:
        try:
            holder = self._holder()[0]
        except FileNotFoundError:
            raise FolderLost(f"{self.path.parent}, or its {NAME}, was removed or moved, so this job stops.") from None
        if holder != token and (holder or not or_released):
            raise FolderLost(f"Another job has taken over {self.path.parent}, so this one stops.")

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
        silent_s = time.time() - renewed_at
        return max(0.0, silent_s) if _may_live(holder) and silent_s < LEASE_S else None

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
        while _may_live((now := self._holder())[0]) and time.monotonic() < deadline:
            if now != first:
                return False
            time.sleep(_POLL_S)
        return True

    def _holder(self) -> tuple[str, float]:
        # Opening the file makes NFS ask its server.
        with self.path.open("rb", buffering=0) as file:
            return file.read().decode(errors="replace"), os.fstat(file.fileno()).st_mtime


def _may_live(token: str) -> bool:
    match token.split():
        case [_, pid, host] if host == socket.gethostname():
            return Path("/proc", pid).exists() or not Path("/proc/self").exists()
    return bool(token)
