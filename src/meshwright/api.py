"""The public functions. Each imports torch only when it is called."""

from dataclasses import dataclass
from pathlib import Path

from meshwright.launch.forkserver import rank_server
from meshwright.launch.seat import seat_from_environment
from meshwright.spec.settings import RunConfig


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    step: int
    """The last step that was trained."""
    loss: float


def train(config: RunConfig, *, nproc: int | None = None) -> TrainResult:
    """Train on `nproc` local ranks or, under torchrun or srun, as one of that launcher's ranks.

    Raises InputError for bad settings or files, before any rank starts, and RunError when the run fails.
    """
    if seat := seat_from_environment():
        from meshwright.launch.start import take_seat

        folder = take_seat(config, nproc, seat)
    else:
        with rank_server("meshwright.launch.start") as context:
            from meshwright.launch.start import start_ranks

            folder = start_ranks(config, nproc, context)
    last = folder.last_metrics()
    return TrainResult(run_dir=folder.path, model_dir=folder.model, step=last["step"], loss=last["loss"])
