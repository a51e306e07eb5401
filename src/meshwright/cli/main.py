"""The program's entry: it loads the commands, and turns whatever ends one into a line and an exit status."""

import io
import signal
import sys

from meshwright.errors import MeshwrightError, RunError
from meshwright.launch.signals import stop_signals_blocked
from meshwright.notices import drain_console


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot show is no reason to lose a result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with stop_signals_blocked():
            from meshwright.cli.app import app
            from meshwright.launch.leaving import leave_with
        try:
            app(prog_name="meshwright")
        except MeshwrightError as error:
            leave_with(error)
        except OSError as error:
            leave_with(RunError(f"{error}."))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        drain_console()
