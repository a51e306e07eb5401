"""Why a job failed. When one rank fails all do, so the ranks agree through the store on the one cause to show."""

import json
import traceback
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from meshwright.comm.group import ExchangeError
from meshwright.errors import InputError, MeshwrightError, RunError

_CAUSE, _ECHO = "failure/cause", "failure/echo"


class Failure(NamedTuple):
    message: str
    is_bad_input: bool = False

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), is_bad_input=True)
        if isinstance(error, MeshwrightError):
            return cls(f"Rank {rank} failed: {error}")
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"Rank {rank} failed:\n{trace}")

    def as_error(self) -> MeshwrightError:
        return InputError(self.message) if self.is_bad_input else RunError(self.message)


def post_failure(store: dist.Store, error: BaseException, rank: int) -> bool:
    """Returns whether this is the failure to show: the first one, where a cause goes before any echo of it."""
    is_echo = isinstance(error, ExchangeError)
    mine = json.dumps([rank, Failure.of(error, rank)])
    with suppress(dist.DistError):
        if is_echo and store.check([_CAUSE]):
            return False
        return store.compare_set(_ECHO if is_echo else _CAUSE, "", mine).decode() == mine
    # The store has gone with its host, which has told the cause unless this is it.
    return not is_echo


def posted_failure(store: dist.Store, *, echo: bool) -> Failure | None:
    key = _ECHO if echo else _CAUSE
    return Failure(*json.loads(store.get(key))[1]) if store.check([key]) else None
