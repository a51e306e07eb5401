"""A progress bar on standard error that shows only when the work takes long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

QUIET_S = 2.0


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    bar = Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(description, total=total)
    show_at = time.monotonic() + QUIET_S

    def advance(amount: int) -> None:
        bar.advance(task, amount)
        if not bar.live.is_started and time.monotonic() >= show_at:
            if not bar.console.is_terminal:  # A log file gets the bar only when it is complete.
                bar.console.print(f"{description}...")
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
