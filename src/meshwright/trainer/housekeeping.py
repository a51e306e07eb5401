"""The loop's small callbacks: the metrics file, the garbage collector, the profiler and the finished model."""

import gc
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from meshwright.models.export import Contents, export_order, write_description, write_weights
from meshwright.parallel.zero import Assembler
from meshwright.storage import sync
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
    """The `model/` folder of a finished run. It appears whole or not at all, in place of an earlier one."""

    def after_run(self, run: Attempt) -> None:
        if not run.is_finished:
            return
        job, trainer, folder = run.job, run.trainer, run.folder
        assemble = Assembler(run.mesh, trainer.unique_pieces(trainer.state()["weight"]))
        carried = folder.carried(job.carried) if job.carried else None
        contents = Contents(
            job.source.spec.shapes, job.arrangement.trained, getattr(job.source.spec, "origin", None), carried
        )
        if run.mesh.rank > 0:
            for name, band in export_order(contents):
                assemble(name, band)
            return
        partial, earlier = folder.path / ".model.partial", folder.path / ".model.earlier"
        for leftover in (partial, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        write_weights(partial, contents, assemble, trainer.dtype)
        tokenizer = folder.tokenizer(job.tokenizer.fingerprint) if job.tokenizer else None
        write_description(partial, job.exported_config, job.generation_config, tokenizer, trainer.dtype)
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if folder.model.exists():
            folder.model.rename(earlier)
        partial.rename(folder.model)
        sync(folder.path)
        shutil.rmtree(earlier, ignore_errors=True)
