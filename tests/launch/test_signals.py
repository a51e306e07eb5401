import signal
import threading

from meshwright.launch.signals import stop_requests


def test_a_signal_that_interrupts_the_handler_of_another_does_not_wait_for_its_lock(monkeypatch):
    entered, real_set = [], threading.Event.set

    def interrupted_set(event):
        entered.append(event)
        if len(entered) == 1:
            signal.raise_signal(signal.SIGUSR1)
        real_set(event)

    with stop_requests() as request:
        monkeypatch.setattr(request, "set", lambda: interrupted_set(request))
        signal.raise_signal(signal.SIGUSR1)
    assert (request.is_set(), len(entered)) == (True, 1)
