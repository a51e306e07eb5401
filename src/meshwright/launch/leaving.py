"""How an error ends the program: one message for the whole job, and an exit status that its launcher can pass on."""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from meshwright.errors import InputError, MeshwrightError, ReportedElsewhere
from meshwright.launch.seat import NotMet, Seat, is_under_mpirun, seat_from_environment
from meshwright.launch.signals import on_stop_signals
from meshwright.notices import drain_console, tell

_TIME_TO_REPORT_S, _TIME_TO_HEAR_S = 3.0, 1.0


def leave_with(error: MeshwrightError) -> NoReturn:
    seat: Seat | None = None
    with suppress(InputError):
        seat = seat_from_environment()
    if seat is None:
        tell(f"error: {error}")
        sys.exit(error.exit_status)
    # Before they have met, every rank of a node finds the same bad input, so the first speaks for them.
    is_repeat = isinstance(error, InputError) and seat.local_rank > 0 and not error.speaks_for_the_job
    speaks = not is_repeat and not isinstance(error, ReportedElsewhere)
    if speaks:
        tell(f"error: {error}")
        drain_console()
    if isinstance(error, NotMet) and is_under_mpirun():
        # MPICH's mpirun ends the ranks that wait for this one only if a signal ends it.
        os.kill(os.getpid(), signal.SIGKILL)
    # srun would report a rank that a signal has ended in place of the one that failed.
    with on_stop_signals(lambda _: os._exit(error.exit_status)):
        if not speaks:
            # The launcher ends all ranks when one exits, so leave time for the one that speaks.
            time.sleep(_TIME_TO_REPORT_S)
        elif seat.rank == 0:
            # Under srun the store lives here, and the others learn the cause from it.
            time.sleep(_TIME_TO_HEAR_S)
    # An orderly exit would wait for collectives that will never finish.
    os._exit(error.exit_status)
