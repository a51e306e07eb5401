"""A save in the background: each rank writes its file, and rank 0 publishes when all have.

The ranks meet in the store. A background thread that used a process group would deadlock with the step's collectives.
"""

import json
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from meshwright.checkpoint.directory import CheckpointDir
from meshwright.checkpoint.manifest import FileRecord, RunState
from meshwright.checkpoint.shard_file import Piece, ShardWriter
from meshwright.errors import StorageFault
from meshwright.retries import retried
from meshwright.storage.files import Place

T = TypeVar("T")

_POLL_S = 0.01


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not keep a failing process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class SaveOutcome(NamedTuple):
    step: int
    flush_s: float
    error: str | None
    """Why there is no checkpoint."""
    pruning_error: str | None = None


class Publisher(NamedTuple):
    """Rank 0's part."""

    publish: Callable[[Place, RunState, list[FileRecord]], object]
    """Given the scratch folder, once all the files are in it."""
    prune: Callable[[], None]
    report: Callable[[SaveOutcome], None]
    """Called from the background thread, as soon as the outcome is known."""


class Saver:
    def __init__(
        self,
        checkpoints: CheckpointDir,
        store: dist.Store,
        attempt: str,
        rank: int,
        world_size: int,
        pieces: Iterable[Piece],
        publisher: Publisher | None,
    ) -> None:
        self._checkpoints, self._store, self._attempt, self._rank, self._world_size = (
            checkpoints,
            store,
            attempt,
            rank,
            world_size,
        )
        self._writer, self._publisher = ShardWriter(pieces), publisher
        self._running: Future[None] | None = None
        self._last_step = 0

    @property
    def is_busy(self) -> bool:
        """While it is, the pieces must not change."""
        return self._running is not None and not self._running.done()

    def start(self, state: RunState, when_ready: Callable[[], None]) -> None:
        """`when_ready` returns once the pieces hold the state. All ranks call this, and none may be busy."""
        self.wait()
        if self._publisher and self._last_step:
            self._store.delete_key(f"save/{self._last_step}/reports")
        self._last_step = state.step
        self._running = in_background("checkpoint", lambda: self._save(state, when_ready))

    def wait(self) -> None:
        """A storage error is reported and is not raised. Anything else is a fault of the program, and is."""
        if self._running is not None:
            self._running.result()

    def late_ranks(self) -> list[int]:
        """Those that have not finished their file of the last save."""
        key = f"save/{self._last_step}"
        done = self._reports(key) if self._store.check([f"{key}/reports"]) else {}
        return [rank for rank in range(self._world_size) if rank not in done]

    def _reports(self, key: str) -> dict[int, str | dict[str, object]]:
        return dict(map(json.loads, self._store.get(f"{key}/reports").splitlines()))

    def _save(self, state: RunState, when_ready: Callable[[], None]) -> None:
        began, key = time.perf_counter(), f"save/{state.step}"
        path = self._checkpoints.shard(state.step, self._attempt, self._rank)
        # Until it is known to be a record, the report is an error: rank 0 waits for one in any case.
        report: str | dict[str, object] = f"rank {self._rank} failed while writing {path}"
        try:
            when_ready()
            report = retried(self._writer.write)(path).model_dump()
        except (OSError, StorageFault) as error:
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            report = f"rank {self._rank} could not write {path}: {reason}"
        except FloatingPointError as error:
            report = f"on rank {self._rank}, {error}"
        finally:
            self._store.append(f"{key}/reports", json.dumps([self._rank, report]) + "\n")  # type: ignore[attr-defined]
            self._store.add(f"{key}/count", 1)
        if self._publisher:
            errors = self._publish(self._publisher, state, path.parent, self._collect(key))
            self._publisher.report(SaveOutcome(state.step, time.perf_counter() - began, *errors))

    def _collect(self, key: str) -> list[str | dict[str, object]]:
        # Polled, because a blocking wait would hold the store's connection against this rank's other threads.
        while self._store.add(f"{key}/count", 0) < self._world_size:
            time.sleep(_POLL_S)
        reports = self._reports(key)
        self._store.delete_key(f"{key}/count")
        return [reports[rank] for rank in range(self._world_size)]

    def _publish(
        self, publisher: Publisher, state: RunState, scratch: Place, reports: list[str | dict[str, object]]
    ) -> tuple[str | None, str | None]:
        """What went wrong with the save, and what with pruning."""
        error = next((report for report in reports if isinstance(report, str)), None)
        if error is None:
            files = [FileRecord.model_validate(report) for report in reports]
            error = _try(lambda: self._check_visible(scratch, files)) or _try(
                lambda: publisher.publish(scratch, state, files)
            )
        if error is not None:
            self._checkpoints.discard(scratch)
            return error, None
        return None, _try(publisher.prune)

    @staticmethod
    @retried
    def _check_visible(scratch: Place, files: list[FileRecord]) -> None:
        # A run.dir on each node's own disk would give checkpoints that look complete and cannot be loaded.
        listed = {entry.name for entry in scratch.iterdir()}
        for file in files:
            if file.name not in listed and not (scratch / file.name).exists():
                raise OSError(f"rank 0 cannot see {file.name}; run.dir must be on storage that all nodes share")


def _try(action: Callable[[], object]) -> str | None:
    try:
        action()
    except (OSError, StorageFault) as error:
        return str(error).rstrip(".")
    return None
