"""The loop's small callbacks: the metrics file, the garbage collector, the profiler and the finished model."""

import gc
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from meshwright.models.adapters import Lora, merged, peft_tensors, write_adapter
from meshwright.models.export import Contents, export_order, write_description, write_weights
from meshwright.models.export_folder import staged
from meshwright.parallel.zero import Assembler
from meshwright.runlog.events import latest
from meshwright.runlog.folder import RunFolder
from meshwright.storage.files import sync
from meshwright.trainer.callback import Attempt, LoopCallback

COLLECT_EVERY_STEPS = 50


class MetricsLog(LoopCallback):
    show: Callable[[Mapping[str, Any]], None]

    def after_step(self, run: Attempt) -> None:
        if run.mesh.rank == 0:
            run.folder.metrics.append(run.metrics)
            self.show(run.metrics)


class GarbageCollection(LoopCallback):
    """Python's collector runs at the same steps on every rank. Left to itself, each rank's pause would stall all."""

    def after_step(self, run: Attempt) -> None:
        if run.step % COLLECT_EVERY_STEPS == 0:
            gc.collect()


@contextmanager
def without_automatic_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    # What exists by now lives as long as the run, and need not be looked through again.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextmanager
def profiled_if_asked(run: Attempt) -> Iterator[None]:
    """Around a step. One rank of each pipeline stage records a trace that Perfetto opens; the others work alike."""
    mesh, step = run.mesh, run.step + 1
    if step not in run.job.config.run.profile_steps:
        yield
        return
    with run.between_steps():
        if mesh.tp.index or mesh.data.index:
            yield
        else:
            with torch.profiler.profile() as profile:
                yield
            path = run.folder.path / "traces" / f"step-{step}-rank-{mesh.rank}.json"
            path.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(path))
            if mesh.rank == 0:
                run.folder.log_event("trace", "info", f"The trace of step {step} is in {path}. Open it in Perfetto.")
        mesh.barrier()


class FinalModel(LoopCallback):
    """A finished run's `model/` and `adapter/`. Those of an earlier end are replaced, and the user's files stay."""

    def __init__(self, run: Attempt) -> None:
        if run.is_finished and run.mesh.rank == 0:
            finish = latest(run.folder.read_events(), "finish")
            is_written = finish and finish.step == run.step == run.folder.last_step() and run.folder.has_model()
            run.context.store.set("model is written", "yes" if is_written else "no")
        self._is_written = run.is_finished and run.context.store.get("model is written") == b"yes"

    def after_run(self, run: Attempt) -> None:
        if not run.is_finished or self._is_written:
            return
        job, trainer, folder = run.job, run.trainer, run.folder
        assemble = Assembler(run.mesh, trainer.unique_pieces(trainer.state()["weight"]))
        carried = folder.carried(job.weights.carried) if job.weights.carried else None
        model, arrangement = job.source.spec, job.weights.arrangement
        contents = Contents(
            model.shapes,
            arrangement.trained,
            getattr(model, "origin", None),
            carried,
            trainer.routing_bias(arrangement),
        )
        # The model comes last, for it marks the run as finished.
        if lora := Lora.of(model):
            tensors = peft_tensors(lora, model.shapes, assemble)
            if run.mesh.rank == 0:
                with _replacing(folder, folder.adapter) as staging:
                    write_adapter(staging, lora, tensors, job.config.model.model_dump())
            del tensors
        read = merged(lora, assemble)
        if run.mesh.rank > 0:
            for name, band in export_order(contents):
                read(name, band)
            return
        with _replacing(folder, folder.model, stale=folder.tokenizer_files()) as staging:
            write_weights(staging, contents, read, trainer.dtype)
            tokenizer = folder.tokenizer(job.tokenizer.fingerprint) if job.tokenizer else None
            write_description(staging, job.exported_config, job.generation_config, tokenizer, trainer.dtype)


@contextmanager
def _replacing(folder: RunFolder, path: Path, stale: Collection[Path] = ()) -> Iterator[Path]:
    """Yields a folder to fill. The first time, `path` then appears whole."""
    folder.check_owner()
    target = path.resolve() if os.path.lexists(path) else path.with_name(f".{path.name}.partial")
    target.mkdir(exist_ok=True)
    with staged(target, stale) as staging:
        yield staging
        folder.check_owner()
    if not path.exists():
        target.rename(path)
        sync(folder.path)
