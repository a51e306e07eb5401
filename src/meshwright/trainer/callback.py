"""What the loop shares with its callbacks, which do everything that is not the step itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from meshwright.checkpoint.memory.keeper import KeeperAddress
from meshwright.comm.mesh import Mesh
from meshwright.data.sample.stream import Stream
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.job import Job
from meshwright.trainer.step import Trainer
from meshwright.trainer.step_reports import StepReport, StepReports
from meshwright.watch.watchdog import Watchdog


@dataclass(frozen=True)
class RankContext:
    """What the launcher gives a rank for one attempt."""

    device: torch.device
    local_ranks: int
    store: dist.Store
    watchdog: Watchdog
    stop_request: Event
    keeper: KeeperAddress | None = None
    """Of the memory tier, where something on this node outlives the rank."""


@dataclass
class Attempt:
    """One rank's view of the run, as it goes."""

    job: Job
    context: RankContext
    mesh: Mesh
    trainer: Trainer
    folder: RunFolder
    stream: Stream
    step: int
    """The steps that are done."""
    restart_clock: Callable[[], None]
    metrics: dict[str, Any] = field(default_factory=dict)
    own_report: StepReport = field(init=False)
    checksums: torch.Tensor = field(init=False)
    reports: StepReports = field(init=False)
    """All ranks' `own_report` and `checksums`."""
    expert_load: NDArray[np.int64] | None = None
    """[sparse layers, experts]: the copies of tokens that each got in this step."""
    is_stopping: bool = False
    stopped_by: str | None = None
    """The user's callback that ended the run."""
    errors: list[str] = field(default_factory=list)
    """On rank 0: what makes the run fail, once it has saved what it can."""

    @property
    def is_finished(self) -> bool:
        return self.step == self.job.config.train.steps

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """For work that may take long, and is no part of a step's time. It must end with a collective."""
        with self.context.watchdog.extended_timeout():
            yield
        self.restart_clock()


class LoopCallback:
    """All ranks make every call, in the order of the loop's list."""

    def before_step(self, run: Attempt) -> None: ...

    def before_reports(self, run: Attempt) -> None:
        """The device is still busy with the step. What all ranks must learn goes into `run.own_report`."""

    def after_step(self, run: Attempt) -> None: ...

    def after_run(self, run: Attempt) -> None:
        """After the last step of an attempt that has not failed."""
