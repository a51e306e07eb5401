"""The loop's side of checkpoints: a quick copy of the state, and the bookkeeping around the background save."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from meshwright.checkpoint.index import describe_groups
from meshwright.checkpoint.manifest import KINDS, VERSION, FileRecord, FrozenRecord, Manifest, RandomState, RunState
from meshwright.checkpoint.saver import Publisher, SaveOutcome, Saver
from meshwright.checkpoint.shard_file import Piece
from meshwright.comm.mesh import Mesh
from meshwright.config.units import format_duration
from meshwright.data.sample.stream import Stream
from meshwright.errors import RunError, Setback, StorageFault
from meshwright.models.adapters import Lora
from meshwright.ops.staging import HostCopies
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.cadence import Cadence
from meshwright.trainer.callback import Attempt, LoopCallback
from meshwright.trainer.compatibility import data_state
from meshwright.trainer.frozen_weights import keep_frozen_weights
from meshwright.trainer.job import Job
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
    ) -> None:
        self._job, self._mesh, self._folder, self._check_replicas = job, mesh, folder, check_replicas
        self._spared = spared
        held = [
            (kind, bucket, bucket.own_part(buffer))
            for kind in KINDS
            for bucket, buffer in zip(trainer.parameters.buckets, trainer.state()[kind], strict=True)
            if bucket.plan.is_first_copy and not bucket.plan.is_frozen and len(buffer)
        ]
        self._copies = HostCopies([part for *_, part in held], mesh.device)
        self._routing_bias = trainer.routing_bias
        trainer.before_update = self._copies.before_sources_change
        pieces = [
            Piece(kind, param.name, box, copy[offset : offset + box.size].view(box.shape).numpy())
            for (kind, bucket, _), copy in zip(held, self._copies.copies, strict=True)
            for param, box, offset in bucket.plan.pieces(bucket.part)
        ]
        attempt = store.compare_set("saver", "", uuid.uuid4().hex[:8]).decode()
        publisher = Publisher(self._publish, self._prune, self._report) if mesh.rank == 0 else None
        self._saver = Saver(folder.checkpoints, store, attempt, mesh.rank, mesh.world.size, pieces, publisher)
        self._cadence = self._new_cadence() if mesh.rank == 0 else None
        self._outcomes: deque[SaveOutcome] = deque()
        self._errors_in_a_row: list[str] = []
        self._frozen: FrozenRecord | None = None
        self._lacks_frozen = bool(job.source.spec.frozen)
        self._loss: float | None = None
        self._pause_s, self._flush_s, self._saving_for_s = 0.0, 0.0, 0.0

    @property
    def is_busy(self) -> bool:
        return self._saver.is_busy

    def before_step(self, run: Attempt) -> None:
        if self._lacks_frozen:
            with run.between_steps():
                self._frozen = keep_frozen_weights(self._job, self._mesh, self._folder, run.context.store)
            self._lacks_frozen = False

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
        began, job = time.perf_counter(), self._job
        routing_bias = self._routing_bias(job.weights.arrangement)
        self._copies.start()
        state = RunState(
            step=step,
            data=data_state(job, stream, step),
            random=RandomState(seed=job.config.train.seed),
            settings=job.config.model_dump(mode="json"),
            config=job.exported_config,
            generation_config=job.generation_config,
            origin=job.weights.origin,
            loss=loss,
            routing_bias=routing_bias,
        )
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

    def _new_cadence(self) -> Cadence:
        failures = sum(event.kind == "restart" for event in self._folder.read_events())
        trained_s = sum(line["step_time_s"] for line in self._folder.metrics.records())
        return Cadence(self._job.config.checkpoint, self._mesh.world.size, failures, trained_s, time.monotonic())

    def _when_ready(self) -> None:
        self._copies.wait()
        if self._mesh.rank == 0:
            # The lines of a checkpoint's steps should last as it does. If they cannot, the log has said so.
            with suppress(OSError, StorageFault):
                self._folder.metrics.sync()

    def _is_milestone(self, step: int) -> bool:
        every = self._job.config.checkpoint.keep_every
        return every is not None and step % every == 0

    def _publish(self, scratch: Path, state: RunState, files: list[FileRecord]) -> None:
        manifest = self._describe(state, files)
        self._folder.check_owner()
        self._folder.checkpoints.publish(scratch, manifest, self._is_milestone(state.step))

    def _prune(self) -> None:
        steps = self._folder.checkpoints.steps()
        spared = {*self._spared(steps), *filter(self._is_milestone, steps)}
        self._folder.checkpoints.prune(self._job.config.checkpoint.keep, spared)

    def _describe(self, state: RunState, files: list[FileRecord]) -> Manifest:
        job = self._job
        model, module = job.source.spec, None
        if job.source.is_wrapped:
            stored = [group._asdict() for group in job.weights.arrangement.trained]
            module = {
                "stored": stored,
                "frozen": model.frozen,
                "carried": job.weights.carried,
                "design": job.source.design,
            }
        content = {"state": state, "kinds": KINDS, "shapes": model.shapes, "files": files, "module": module}
        muon, lora = [name for name, param in model.whole_params.items() if param.rule == "muon"], Lora.of(model)
        content |= {"frozen": self._frozen, "muon": muon, "lora": lora and lora._asdict()}
        groups = describe_groups(model, job.layout, job.seq_len)
        return Manifest.model_validate({"version": VERSION, "groups": groups, **content})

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
