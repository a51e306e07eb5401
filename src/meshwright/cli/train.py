import sys

from meshwright import api
from meshwright.cli.arguments import Nproc, Settings, load_settings
from meshwright.launch.seat import seat_from_environment
from meshwright.launch.signals import on_stop_signals, outlive_stop_signals
from meshwright.notices import guard_console, tell


def train(settings: Settings = None, nproc: Nproc = None) -> None:
    """Train a model. Run again on the same run.dir, it resumes."""
    guard_console()
    # Containers and impatient users repeat a signal, which must not turn a clean stop into a failure.
    outlive_stop_signals()
    # Once ranks run, they take these signals over, and save first.
    with on_stop_signals(_stop_early):
        result = api.train(load_settings(settings), nproc=nproc)
        seat = seat_from_environment()
        if seat is None or seat.rank == 0:
            losses = f"loss {result.loss:.4f}" + (
                "" if result.val_loss is None else f", val loss {result.val_loss:.4f}"
            )
            doubt = f" It diverged at step {result.diverged_at}." if result.diverged_at else ""
            outcome = f"The model is in {result.model_dir}" if result.model_dir else "Run the same command to go on."
            print(f"Trained to step {result.step}, {losses}.{doubt} {outcome}")


def _stop_early(_: int) -> None:
    tell("Stopped while no step was running. Nothing is lost.")
    sys.exit(0)
