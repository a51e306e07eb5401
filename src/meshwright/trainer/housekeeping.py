"""The loop's small callbacks: the metrics file, the garbage collector and the profiler."""

import gc
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from meshwright.storage.files import copy_file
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
            with tempfile.TemporaryDirectory() as scratch:
                profile.export_chrome_trace(str(trace := Path(scratch, path.name)))
                copy_file(trace, path)
            if mesh.rank == 0:
                run.folder.log_event("trace", "info", f"The trace of step {step} is in {path}. Open it in Perfetto.")
        mesh.barrier()
