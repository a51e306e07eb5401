"""Ranks are forked from a server that has imported torch once: a tenth of the time and memory of spawning them."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext
from types import ModuleType

from meshwright.launch.signals import stop_signals_blocked


@contextmanager
def rank_server(*preload: str) -> Iterator[ForkServerContext]:
    """The server starts importing at once, while the caller goes on. It is gone when the block ends."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    is_ours = forkserver._forkserver._forkserver_pid is None  # type: ignore[attr-defined]
    # Stop signals often go to a whole process group. The helpers must outlive them, and a rank must not see one before
    # it can handle it. Starting the first helper lifts the block, so each gets its own.
    for helper in (resource_tracker, forkserver):
        with without_main_module(), stop_signals_blocked():
            helper.ensure_running()
    try:
        yield context
    finally:
        # multiprocessing has no public way to stop its helpers. They end only when their other children have.
        if is_ours and not multiprocessing.active_children():
            os.kill(forkserver._forkserver._forkserver_pid, signal.SIGKILL)  # type: ignore[attr-defined]
            forkserver._forkserver._stop()  # type: ignore[attr-defined]


@contextmanager
def without_main_module() -> Iterator[None]:
    """A new process would otherwise run the user's script again, and with it the call that started the process."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def end_with_parent() -> None:
    """For a forked process: do not outlive the launcher, even when that is killed outright."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="end-with-parent", daemon=True).start()
