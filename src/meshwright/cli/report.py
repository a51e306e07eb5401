from pathlib import Path
from typing import Annotated

import typer

from meshwright.errors import InputError


def report(
    run_dir: Path,
    out: Annotated[Path | None, typer.Option(help="By default report.html in the run's folder.")] = None,
) -> None:
    """Write one offline HTML page about a run, finished or not."""
    from meshwright.runlog.report.page import run_page, write_page
    from meshwright.runlog.report.records import INPUTS, read_run

    run, out = read_run(run_dir), out or run_dir / "report.html"
    if out.resolve() in [(run_dir / name).resolve() for name in INPUTS]:
        raise InputError(f"--out {out} would overwrite the run's own {out.name}. Choose another file.")
    write_page(run_page(run), out)
    print(out)
