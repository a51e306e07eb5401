import os
import signal
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from meshwright import RunConfig
from meshwright.launch.ranks import open_ranks
from meshwright.launch.signals import STOP_SIGNALS, stop_requests
from tests.support.program import MESHWRIGHT, ROOT, Program, read_lines, run, srun_tasks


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


def _work_that_is_signalled_once_it_is_done(context):
    at_work = signal.getsignal(signal.SIGTERM)

    def signal_late():
        while signal.getsignal(signal.SIGTERM) is at_work:
            time.sleep(0.01)
        time.sleep(0.1)
        for number in STOP_SIGNALS:
            os.kill(os.getpid(), number)

    # The process waits for this thread before it exits.
    threading.Thread(target=signal_late).start()
    return "saved"


def launch():
    with open_ranks(RunConfig.load(None), 1) as ranks:
        print(ranks.run(_work_that_is_signalled_once_it_is_done))


def test_a_stop_signal_that_reaches_a_rank_on_its_way_out_is_no_failure():
    assert run(sys.executable, "-c", f"from {__name__} import launch; launch()", cwd=ROOT).stdout == "saved\n"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["nproc", "srun"])
def test_a_stop_signal_that_is_repeated_until_the_end_leaves_the_status_0(tmp_path, words, launcher):
    words += ["train.steps=100000", "layout.dp=2"]
    with ExitStack() as stack:
        programs = [
            stack.enter_context(Program(*MESHWRIGHT, *words, env=env, cold=True))
            for env in (srun_tasks(2) if launcher == "srun" else [None])
        ]
        programs[0].wait_until(lambda: read_lines(tmp_path / "run/metrics.jsonl"))
        deadline = time.monotonic() + 60
        while any(program.process.poll() is None for program in programs) and time.monotonic() < deadline:
            for program in programs:
                program.process.send_signal(signal.SIGUSR1)
            time.sleep(0.02)
        assert "Saved step" in "".join(program.finish().stderr for program in programs)
