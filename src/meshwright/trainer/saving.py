"""The loop's side of checkpoints in storage: a quick copy of the state, and the books of the background save."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import torch.distributed as dist

from meshwright.checkpoint.manifest import FileRecord, FrozenRecord, RunState
from meshwright.checkpoint.saver import Publisher, SaveOutcome, Saver
from meshwright.checkpoint.shard_file import Piece
from meshwright.comm.mesh import Mesh
from meshwright.config.units import format_duration
from meshwright.data.sample.stream import Stream
from meshwright.errors import RunError, Setback, StorageFault
from meshwright.ops.staging import HostCopies
from meshwright.runlog.folder import RunFolder
from meshwright.storage.files import Place
from meshwright.trainer.cadence import Cadence, History
from meshwright.trainer.callback import Attempt, LoopCallback
from meshwright.trainer.job import Job
from meshwright.trainer.snapshot import attempt_name, make_manifest, run_state, saved_parts
from meshwright.trainer.step import Trainer
from meshwright.watch.finding import name_ranks

MOST_FAILED_SAVES = 3
SLOW_SAVE_S, STUCK_SAVE_S = 5 * 60.0, 60 * 60.0


class Checkpointer(LoopCallback):
    def __init__(
        self,
        job: Job,
        mesh: Mesh,
        trainer: Trainer,
        folder: RunFolder,
        store: dist.Store,
        check_replicas: Callable[[int], None] = lambda step: None,
        spared: Callable[[Sequence[int]], Collection[int]] = lambda steps: (),
        frozen: Callable[[], FrozenRecord | None] = lambda: None,
        is_behind_memory: bool = False,
    ) -> None:
        self._job, self._mesh, self._folder, self._check_replicas = job, mesh, folder, check_replicas
        self._spared = spared
        self._trainer, self._frozen = trainer, frozen
        parts = saved_parts(trainer)
        self._copies = HostCopies([part.values for part in parts], mesh.device)
        trainer.before_update.append(self._copies.before_sources_change)
        pieces = [
            Piece(part.kind, name, box, copy[offset : offset + box.size].view(box.shape).numpy())
            for part, copy in zip(parts, self._copies.copies, strict=True)
            for name, box, offset in part.pieces
        ]
        attempt = attempt_name(store)
        publisher = Publisher(self._publish, self._prune, self._report) if mesh.rank == 0 else None
        self._saver = Saver(folder.checkpoints, store, attempt, mesh.rank, mesh.world.size, pieces, publisher)
        self._is_milestone, self._cadence = job.config.checkpoint.is_milestone, None
        if mesh.rank == 0:
            history = History.of(folder, is_behind_memory)
            self._cadence = Cadence(job.config.checkpoint, mesh.world.size, history, time.monotonic())
        self._outcomes: deque[SaveOutcome] = deque()
        self._errors_in_a_row: list[str] = []
        self._loss: float | None = None
        self._pause_s, self._flush_s, self._saving_for_s = 0.0, 0.0, 0.0

    @property
    def is_busy(self) -> bool:
        return self._saver.is_busy

    def before_reports(self, run: Attempt) -> None:
        is_due = self._cadence is not None and self._cadence.is_due(run.step, time.monotonic())
        is_due = is_due or self._is_milestone(run.step)
        run.own_report = run.own_report._replace(wants_save=is_due, is_saving=self.is_busy)

    def after_step(self, run: Attempt) -> None:
        if self._cadence:
            self._cadence.step_done(run.metrics["step_time_s"], run.metrics.get("global_batch"))
        if not self.is_busy:
            self.wait()
        elif self._cadence:
            self._notice_a_stuck_save(run.metrics["step_time_s"])
        if run.reports.combined.wants_save or run.is_stopping or run.is_finished:
            if run.reports.combined.is_saving:
                # All wait for the slowest writer here, and not in the next step, where it would look like a hang.
                with run.context.watchdog.extended_timeout():
                    self.wait()
                    self._mesh.barrier()
            self._check_replicas(run.step)
            self.save(run.step, run.stream, run.metrics["loss"])

    def after_run(self, run: Attempt) -> None:
        self.wait()
        if self._errors_in_a_row:
            done = f"The model is in {self._folder.model}" if run.is_finished else f"Stopped after step {run.step}"
            run.errors.append(f"{done}, but could not save a checkpoint to go on from: {self._errors_in_a_row[-1]}.")
        elif run.errors:
            run.errors.append(f"Step {run.step} is saved.")

    def save(self, step: int, stream: Stream, loss: float | None = None) -> None:
        """All ranks call this, when none is busy. It returns as soon as training may go on."""
        self.wait()
        began = time.perf_counter()
        state = run_state(self._job, self._trainer, stream, step, loss)
        self._copies.start()
        self._loss = loss
        self._pause_s, self._saving_for_s = time.perf_counter() - began, 0.0
        self._saver.start(state, self._when_ready)
        if self._cadence:
            self._cadence.save_began(self._pause_s, time.monotonic())

    def wait(self) -> None:
        """Until this rank's file is written and, on rank 0, until the checkpoint is published."""
        self._saver.wait()
        if self._cadence is None:
            return
        while self._outcomes:
            outcome = self._outcomes.popleft()
            self._flush_s = outcome.flush_s
            self._cadence.save_ended(outcome.flush_s, failed=outcome.error is not None)
            self._errors_in_a_row = [*self._errors_in_a_row, outcome.error] if outcome.error else []
        if len(self._errors_in_a_row) >= MOST_FAILED_SAVES:
            raise RunError(
                f"{MOST_FAILED_SAVES} saves in a row have failed, so training on would only add to what can be lost. "
                f"The last: {self._errors_in_a_row[-1]}. Mend the storage and run the same command again."
            )
        if news := self._cadence.news():
            self._folder.log_event("checkpoint_interval", "info", news, interval_s=self._cadence.interval_s())

    def _notice_a_stuck_save(self, step_time_s: float) -> None:
        """No other save can start while this one runs, so the work at risk grows with every step."""
        earlier_s, self._saving_for_s = self._saving_for_s, self._saving_for_s + step_time_s
        slow_s, stuck_s = (max(limit_s, 5 * self._flush_s) for limit_s in (SLOW_SAVE_S, STUCK_SAVE_S))
        if earlier_s <= slow_s < self._saving_for_s or self._saving_for_s > stuck_s:
            late = name_ranks(self._saver.late_ranks() or [0])
            message = f"A save has been running for {format_duration(self._saving_for_s)}, held up by {late}."
            self._folder.log_event("checkpoint_slow", "warning", message)
        if self._saving_for_s > stuck_s:
            raise Setback("A save is stuck in the storage.")

    def _when_ready(self) -> None:
        self._copies.wait()
        if self._mesh.rank == 0:
            # The lines of a checkpoint's steps should last as it does. If they cannot, the log has said so.
            with suppress(OSError, StorageFault):
                self._folder.metrics.sync()

    def _publish(self, scratch: Place, state: RunState, files: list[FileRecord]) -> None:
        manifest = make_manifest(self._job, state, files, self._frozen())
        self._folder.check_owner()
        self._folder.checkpoints.publish(scratch, manifest, self._is_milestone(state.step))

    def _prune(self) -> None:
        steps = self._folder.checkpoints.steps()
        spared = {*self._spared(steps), *filter(self._is_milestone, steps)}
        self._folder.checkpoints.prune(self._job.config.checkpoint.keep, spared)

    def _report(self, outcome: SaveOutcome) -> None:
        log, step = self._folder.log_event, outcome.step
        if outcome.error:
            log("checkpoint_failed", "error", f"The checkpoint of step {step} failed: {outcome.error}.", step=step)
        else:
            times = (
                f"a pause of {format_duration(self._pause_s)} and {format_duration(outcome.flush_s)} in the background"
            )
            message = f"Saved {self._folder.checkpoints.folder(step).name}, with {times}."
            log(
                "checkpoint",
                "info",
                message,
                step,
                show=False,
                pause_s=self._pause_s,
                flush_s=outcome.flush_s,
                loss=self._loss,
            )
        if outcome.pruning_error:
            log("checkpoint_pruning", "warning", f"An old checkpoint could not be removed: {outcome.pruning_error}.")
        self._outcomes.append(outcome)
