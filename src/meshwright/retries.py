"""Storage errors that pass, such as NFS's stale handles, and the one way in which they are retried."""

import errno
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from meshwright.errors import MeshwrightError, StorageFault
from meshwright.notices import tell

P = ParamSpec("P")
T = TypeVar("T")

_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ESHUTDOWN)
PAUSES_S = (0.05, 0.2, 0.75, 2.0, 3.0)
"""Together they stay below the usual run.hang_timeout."""
_NOTICEABLE_S = 1.0
_waiting_since: dict[object, float] = {}
_listeners: list[Callable[[str], None]] = [lambda message: tell(f"warning: {message}")]


def report_storage_trouble(message: str) -> None:
    _listeners[-1](message)


@contextmanager
def storage_trouble_goes_to(listener: Callable[[str], None]) -> Iterator[None]:
    """From all threads of this process."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@contextmanager
def excused_wait() -> Iterator[None]:
    """For a wait on a store or a peer that has a time limit of its own. The watchdog does not take it for a hang."""
    _waiting_since[wait := object()] = time.monotonic()
    try:
        yield
    finally:
        del _waiting_since[wait]


def is_waiting() -> bool:
    """In any thread of this process."""
    return any(time.monotonic() - began > _NOTICEABLE_S for began in _waiting_since.copy().values())


def retried(action: Callable[P, T]) -> Callable[P, T]:
    """The same action, repeated after a passing error or an error that one has caused. It ends in StorageFault."""

    @functools.wraps(action)
    def repeat(*args: P.args, **keys: P.kwargs) -> T:
        for tries, pause_s in enumerate((*PAUSES_S, None), 1):
            try:
                return action(*args, **keys)
            except (OSError, MeshwrightError) as error:
                if not _is_passing(error):
                    raise
                what = str(error).rstrip(".")
                if pause_s is None:
                    raise StorageFault(f"{what}. The storage failed {tries} times in a row.") from error
                if tries == 1:
                    report_storage_trouble(f"{what}. Trying again.")
                time.sleep(pause_s)
        raise AssertionError

    return repeat


def _is_passing(error: BaseException | None) -> bool:
    if error is None or isinstance(error, StorageFault):
        return False
    return (isinstance(error, OSError) and error.errno in _PASSING) or _is_passing(error.__cause__)
