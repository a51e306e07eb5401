"""Python's collector runs at the same steps on every rank. Left to itself, each rank's pause would stall all."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

EVERY_STEPS = 50


@contextmanager
def collection_in_step() -> Iterator[Callable[[int], None]]:
    """Yields what to call after each step."""

    def after_step(step: int) -> None:
        if step % EVERY_STEPS == 0:
            gc.collect()

    was_enabled = gc.isenabled()
    gc.disable()
    # What exists by now lives as long as the run, and need not be looked through again.
    gc.freeze()
    try:
        yield after_step
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()
