"""The program: its commands, and how errors become a message and an exit status."""

import io
import os
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import typer

from meshwright.cli.check import check
from meshwright.cli.cluster import cluster
from meshwright.cli.export import export
from meshwright.cli.inspect import inspect
from meshwright.cli.plan import plan
from meshwright.cli.prepare import prepare
from meshwright.cli.probe import probe
from meshwright.cli.report import report
from meshwright.cli.slurm import slurm
from meshwright.cli.train import train
from meshwright.cli.verify import verify
from meshwright.errors import InputError, MeshwrightError, ReportedElsewhere
from meshwright.launch.seat import Seat, seat_from_environment
from meshwright.notices import tell

_TIME_TO_REPORT_S = 3.0

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train, prepare, plan, check, verify, probe, cluster, export, inspect, report, slurm):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"meshwright {version('meshwright')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train language models split four ways, with exactly the result of one process."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot show is no reason to lose a result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="meshwright")
    except MeshwrightError as error:
        seat: Seat | None = None
        with suppress(InputError):
            seat = seat_from_environment()
        # Every rank of a node finds the same bad input, so the first speaks for them.
        if isinstance(error, ReportedElsewhere) or (isinstance(error, InputError) and seat and seat.local_rank):
            # The launcher ends all ranks when one exits, so leave time for the one that speaks.
            time.sleep(_TIME_TO_REPORT_S)
        else:
            tell(f"error: {error}")
        if seat:
            # An orderly exit would wait for collectives that will never finish.
            os._exit(error.exit_status)
        sys.exit(error.exit_status)
