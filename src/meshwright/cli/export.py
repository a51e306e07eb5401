from pathlib import Path
from typing import Annotated

import typer

from meshwright import api
from meshwright.config.settings import WeightPrecision


def export(
    run_dir: Path,
    out_dir: Path,
    step: Annotated[int | None, typer.Option(help="By default the newest checkpoint that is sound.")] = None,
    precision: Annotated[WeightPrecision | None, typer.Option(help="By default the run's own.")] = None,
) -> None:
    """Write a Hugging Face folder from a checkpoint."""
    result = api.export(run_dir, out_dir, step=step, precision=precision)
    print(f"Exported step {result.step} to {result.model_dir}")
