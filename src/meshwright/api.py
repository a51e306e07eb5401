"""The public functions. Each imports torch only when it is called."""

import math
import os
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from meshwright.errors import InputError
from meshwright.launch.forkserver import rank_server
from meshwright.launch.seat import seat_from_environment
from meshwright.spec.settings import Precision, RunConfig


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    run_dir: Path
    model_dir: Path | None
    """None when a signal stopped the run before its last step."""
    step: int
    """The last step that was trained."""
    loss: float


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    model_dir: Path
    step: int


def train(config: RunConfig, *, nproc: int | None = None) -> TrainResult:
    """Train, or resume, on `nproc` local ranks or, under torchrun or srun, as one of that launcher's ranks.

    Raises InputError for bad settings or files, and RunError when the run fails.
    """
    if seat := seat_from_environment():
        from meshwright.launch.seated import take_seat

        folder = take_seat(config, nproc, seat)
    else:
        with rank_server("meshwright.launch.local") as context:
            from meshwright.launch.local import start_ranks

            folder = start_ranks(config, nproc, context)
    # Only a finished checkpoint that was copied without its metrics leaves no line.
    step, loss = config.train.steps, math.nan
    for last in deque(folder.metrics.records(), maxlen=1):
        step, loss = last["step"], last["loss"]
    model_dir = folder.model if step == config.train.steps else None
    return TrainResult(run_dir=folder.path, model_dir=model_dir, step=step, loss=loss)


def export(
    run_dir: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    step: int | None = None,
    precision: Precision | None = None,
) -> ExportResult:
    """Write a Hugging Face folder from a checkpoint: by default the newest sound one, in the run's precision."""
    from meshwright.trainer.run_folder import RunFolder
    from meshwright.trainer.stored import export_checkpoint

    if precision not in (None, *get_args(Precision)):
        raise InputError(f"precision={precision!r}: it should be {' or '.join(get_args(Precision))}.")
    exported = export_checkpoint(RunFolder(Path(run_dir)), Path(out_dir), step, precision)
    return ExportResult(model_dir=Path(out_dir), step=exported)
