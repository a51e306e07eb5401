"""Ranks are forked from a server that has imported torch once: a tenth of the time and memory of spawning them."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext
from types import ModuleType
from typing import Any

from meshwright.launch.signals import stop_signals_blocked

_server: Any = forkserver._forkserver


@contextmanager
def rank_server(*preload: str) -> Iterator[ForkServerContext]:
    """The server starts importing at once, while the caller goes on. It is gone when the block ends."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    is_ours = _server._forkserver_pid is None
    _start_helpers()
    try:
        yield context
    finally:
        if is_ours:
            _stop_server()


def preload_too(module: str) -> None:
    """A server imports only as it starts, so this replaces it."""
    if module not in _server._preload_modules and _stop_server():
        forkserver.set_forkserver_preload([*_server._preload_modules, module])
        _start_helpers()


def _start_helpers() -> None:
    # Stop signals often go to a whole process group. The helpers must outlive them, and a rank must not see one before
    # it can handle it. Starting the first helper lifts the block, so each gets its own.
    for helper in (resource_tracker, forkserver):
        with without_main_module(), stop_signals_blocked():
            helper.ensure_running()


def _stop_server() -> bool:
    """Unless it has children. multiprocessing has no public way to do it."""
    if is_idle := not multiprocessing.active_children():
        os.kill(_server._forkserver_pid, signal.SIGKILL)
        _server._stop()
    return is_idle


def wake_server() -> None:
    """The ranks' exit statuses come through the server, so if it were stopped nothing would be noticed."""
    with suppress(ProcessLookupError):
        os.kill(_server._forkserver_pid, signal.SIGCONT)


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
