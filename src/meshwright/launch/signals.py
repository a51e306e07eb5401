"""The signals that ask a job to save and stop."""

import atexit
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


def _heeded() -> list[signal.Signals]:
    """nohup asks for a hang-up to change nothing."""
    return [each for each in STOP_SIGNALS if (each, signal.getsignal(each)) != (signal.SIGHUP, signal.SIG_IGN)]


def outlive_stop_signals() -> None:
    """From now on they do nothing outside `on_stop_signals`. Unlike SIG_IGN, this keeps one that is pending."""
    for number in _heeded():
        signal.signal(number, lambda *_: None)
        # The interpreter drops its handlers before it unloads torch, which is slow.
        atexit.register(signal.signal, number, signal.SIG_IGN)


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Signals that were blocked until now are delivered on entry. Outside the main thread this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, lambda number, _: handle(number)) for number in _heeded()}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that a stop signal sets."""
    event, signals = threading.Event(), count()

    def set_once(_: int) -> None:
        # Apptainer repeats a signal. The second handler may interrupt the first, which holds the event's lock.
        if next(signals) == 0:
            event.set()

    with on_stop_signals(set_once):
        yield event


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """They arrive when it ends, which keeps them out of an import. A process that is started inside inherits it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
