"""The loop over steps, on one rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from meshwright.comm.mesh import build_mesh
from meshwright.errors import RunError
from meshwright.ops.device import peak_memory_bytes
from meshwright.runlog.dashboards.keeper import sinks_running
from meshwright.runlog.dashboards.sink import sinks_asked_for
from meshwright.runlog.folder import RunFolder
from meshwright.runlog.progress import progress_display
from meshwright.trainer.batch import BatchReader
from meshwright.trainer.final_model import write_final_model
from meshwright.trainer.garbage import collection_in_step
from meshwright.trainer.job import Job
from meshwright.trainer.meter import Meter
from meshwright.trainer.opening import open_attempt
from meshwright.trainer.rank_context import RankContext
from meshwright.trainer.resume import restore
from meshwright.trainer.saving import Checkpointer
from meshwright.trainer.self_check import check_kernels
from meshwright.trainer.step import Trainer
from meshwright.trainer.step_reports import StepReport, gather_step_reports
from meshwright.trainer.tracing import traced
from meshwright.trainer.validation import Validator
from meshwright.trainer.watching import Watchers
from meshwright.watch.timings import StepTimer, Timings


class Loop:
    def __init__(self, job: Job, context: RankContext) -> None:
        self._job, self._context, self._folder = job, context, RunFolder(job.run_dir)
        config, model = job.config, job.source.spec
        self._mesh = mesh = build_mesh(job.layout, model, context.device, context.watchdog.ledger)
        self._trainer = Trainer(config, model, mesh)
        start = restore(job, mesh, self._trainer, self._folder, context.store)
        self._step, self._position = start.step, start.position
        self._meter = Meter(mesh, model, job.seq_len, self._trainer.dtype, context.local_ranks)
        self._watchers = Watchers(job, mesh, self._trainer, context.store, start)
        self._timer = StepTimer(mesh.ledger.stopwatch, mesh.device)
        self._last_timings: Callable[[], Timings] = Timings
        if mesh.rank == 0:
            open_attempt(job, self._folder, start)
            self._folder.log_event("peak", "info", self._meter.peak_note)
        if start.step < config.train.steps:
            self._check_kernels()
        self._validator = job.validation and Validator(job, job.validation, mesh, self._trainer, context.watchdog)
        if self._validator:
            self._validator.announce(start.step)
        saves = config.checkpoint.every != "never"
        self._saves = Checkpointer(job, mesh, self._trainer, self._folder, context.store) if saves else None

    def run(self, stop_after: int | None = None) -> None:
        names = sinks_asked_for(self._job.config.run) if self._mesh.rank == 0 else []
        tell = partial(self._folder.log_event, "dashboard")
        with ExitStack() as sinks:
            sinks.enter_context(sinks_running(names, self._folder.path, self._step, tell))
            self._train(stop_after)
            with self._context.watchdog.extended_timeout():
                self._close(is_trial=stop_after is not None)
                sinks.close()
                # No rank may leave while another still needs it.
                self._mesh.barrier()

    def _check_kernels(self) -> None:
        job = self._job
        kernels = check_kernels(
            job.config, job.source.spec, self._mesh, self._trainer, self._context.store, job.mask_at
        )
        if self._mesh.rank == 0:
            for warning in kernels.warnings:
                self._folder.log_event("kernel_rejected", "warning", warning, step=self._step)
            self._folder.log_event("kernels", "info", kernels.summary, step=self._step, **kernels._asdict())

    def _train(self, stop_after: int | None) -> None:
        steps, stopping = self._job.config.train.steps, False
        self._meter.restart_clock()
        with (
            progress_display(stop_after or steps, visible=self._mesh.rank == 0) as show,
            collection_in_step() as collect,
            BatchReader(self._mesh, self._job.samples, self._job.mask_at, stop_after or steps) as batches,
        ):
            while self._step < steps and not stopping:
                with self._profiling_if_asked():
                    metrics, heard = self._train_one_step(batches)
                # Before the save, so that no resumed run passes a validation by.
                metrics = metrics | self._validate_if_due()
                if self._mesh.rank == 0:
                    self._folder.metrics.append(metrics)
                    show(metrics)
                collect(self._step)
                stopping = bool(heard.wants_stop) or self._step == stop_after
                if self._saves:
                    self._saves.step_done(metrics["step_time_s"])
                    if heard.wants_save or stopping or self._step == steps:
                        self._save(self._saves, heard)

    def _train_one_step(self, batches: BatchReader) -> tuple[dict[str, Any], StepReport]:
        step, saves = self._step + 1, self._saves
        positions = range(self._position, self._position + self._job.config.train.global_batch)
        self._watchers.before_step(step, positions)
        with self._timer.reading_data():
            batch, digest = batches.read(positions, step)
        with self._timer.stepping():
            result = self._trainer.step(batch)
        own = StepReport(
            digest,
            peak_memory_bytes(self._mesh.device),
            wants_stop=self._context.stop_request.is_set(),
            wants_save=saves is not None and saves.is_due(step),
            is_saving=saves is not None and saves.is_busy,
            attended_pairs=batch.attended_pairs,
        )
        # The last step's events are read only now, while the device is busy with this one.
        roll = gather_step_reports(self._mesh, own, self._last_timings(), self._watchers.replicas.checksums(step))
        self._last_timings = self._timer.take()
        metrics = self._meter.measure(batch, result, roll, positions.stop)
        self._watchers.after_step(metrics, roll)
        self._context.watchdog.step_done(metrics["step_time_s"])
        self._step, self._position = step, positions.stop
        return metrics, roll.heard

    def _validate_if_due(self) -> dict[str, float]:
        if not self._validator or not self._validator.plan.is_due(self._step):
            return {}
        with self._context.watchdog.extended_timeout():
            figures = self._validator.measure(self._step, self._context.stop_request.is_set)
        self._meter.restart_clock()
        return figures

    @contextmanager
    def _profiling_if_asked(self) -> Iterator[None]:
        if self._step + 1 not in self._job.config.run.profile_steps:
            yield
            return
        with self._context.watchdog.extended_timeout():
            with traced(self._mesh, self._folder, self._step + 1):
                yield
            self._mesh.barrier()
        self._meter.restart_clock()

    def _save(self, saves: Checkpointer, heard: StepReport) -> None:
        if heard.is_saving:
            # All wait for the slowest writer here, and not in the next step, where it would look like a hang.
            with self._context.watchdog.extended_timeout():
                saves.wait()
                self._mesh.barrier()
        self._watchers.replicas.check_everything(self._step)
        saves.save(self._step, self._position)

    def _close(self, is_trial: bool) -> None:
        finished = self._step == self._job.config.train.steps
        if finished:
            self._watchers.replicas.check_everything(self._step)
            write_final_model(self._job, self._mesh, self._trainer, self._folder)
        if self._saves:
            self._saves.wait()
        if self._mesh.rank > 0:
            return
        self._folder.metrics.sync()
        if self._saves and self._saves.last_error:
            done = f"The model is in {self._folder.model}" if finished else f"Stopped after step {self._step}"
            raise RunError(f"{done}, but could not save a checkpoint to go on from: {self._saves.last_error}.")
        if finished:
            self._folder.log_event("finish", "info", f"Finished {self._step} steps.", show=False, step=self._step)
        elif self._saves:
            self._folder.log_event(
                "stop", "info", f"Saved step {self._step} and stopped.", show=not is_trial, step=self._step
            )
        else:
            message = f"Stopped after step {self._step}. With checkpoint.every=never, nothing is saved."
            self._folder.log_event("stop", "warning", message, step=self._step)
