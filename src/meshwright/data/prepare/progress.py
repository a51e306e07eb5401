"""Progress on standard error, shown only when the work takes long: a bar in a terminal, and lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from meshwright.notices import tell

QUIET_S = 2.0
_LOG_EVERY_S = 30.0


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done."""
    bar = Progress(console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task(description, total=total, completed=done)
    show_at = time.monotonic() + QUIET_S

    def advance(amount: int) -> None:
        nonlocal show_at
        bar.advance(task, amount)
        if time.monotonic() >= show_at:
            show_at = time.monotonic() + _LOG_EVERY_S
            if bar.console.is_terminal:
                bar.start()
            else:
                tell(f"{description}: {bar.tasks[0].percentage:.0f}%")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
