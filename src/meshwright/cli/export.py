import sys
from typing import Annotated

import typer

from meshwright import api
from meshwright.config.settings import WeightPrecision
from meshwright.launch.signals import on_stop_signals


def export(
    run_dir: str,
    out_dir: str,
    step: Annotated[int | None, typer.Option(help="By default the newest checkpoint that is sound.")] = None,
    precision: Annotated[WeightPrecision | None, typer.Option(help="By default the run's own.")] = None,
) -> None:
    """Write a Hugging Face folder from a checkpoint."""
    # By an exception, so that what was half written is removed.
    with on_stop_signals(lambda number: sys.exit(128 + number)):
        result = api.export(run_dir, out_dir, step=step, precision=precision)
    print(f"Exported step {result.step} to {result.model_dir}")
