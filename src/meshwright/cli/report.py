from typing import Annotated

import typer

from meshwright.errors import InputError
from meshwright.storage.files import place


def report(
    folders: Annotated[list[str], typer.Argument(metavar="RUN_DIR...")],
    out: Annotated[
        str | None,
        typer.Option(help="By default report.html in the run's folder, or comparison.html in the first's."),
    ] = None,
) -> None:
    """Write one offline HTML page about a run, finished or not, or one that compares several."""
    from meshwright.runlog.report.page import comparison_page, run_page, write_page
    from meshwright.runlog.report.records import INPUTS, read_run

    run_dirs = list(map(place, folders))
    runs = list(map(read_run, run_dirs))
    page = place(out) if out else run_dirs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    if page.resolve() in [(run_dir / name).resolve() for run_dir in run_dirs for name in INPUTS]:
        raise InputError(f"--out {out} would overwrite the run's own {page.name}. Choose another file.")
    names = [run.name for run in runs]
    names = names if len(set(names)) == len(names) else list(map(str, run_dirs))
    write_page(run_page(runs[0]) if len(runs) == 1 else comparison_page(runs, names), page)
    print(page)
