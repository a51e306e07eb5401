"""Python programs forked from a server that has imported the package once. A cold start costs seconds of imports.

A warm program has its own session, environment, folder and streams, and ends as any interpreter does.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing import util
from pathlib import Path

_PRELOADED = (
    "meshwright.cli.app",
    "meshwright.launch.external",
    "meshwright.launch.training",
    "torch.distributed.run",
    "torch._dynamo",
)


class WarmProcess:
    """The part of `subprocess.Popen` that the tests use, for `python -m MODULE ...`."""

    def __init__(self, words, stdout, stderr, env, cwd):
        self.args, self.returncode = words, None
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = json.dumps([words[2:], env, str(Path(cwd or ".").absolute())]).encode()
            socket.send_fds(_server(), [request], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        self.pid = int(self._reports.recv(32))

    def poll(self, timeout_s=0):
        if self.returncode is None and select.select([self._reports], [], [], timeout_s)[0]:
            with self._reports:
                self.returncode = int(self._reports.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


def usual_environment():
    """Unbuffered output would hide a missing flush, and a write that fails only at the exit."""
    return {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        server = subprocess.Popen(command, env=usual_environment(), pass_fds=[theirs.fileno()], **quiet)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _serve(requests):
    """It returns only in a forked program, with the words after `python -m`."""
    del sys.path[0]
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 2**18, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _start(*descriptors, *json.loads(request))
        for descriptor in descriptors:
            os.close(descriptor)


def _start(reports, stdout, stderr, words, env, cwd):
    # Only a parent can learn an exit status, so one stays behind to report it.
    if pid := os.fork():
        with suppress(OSError):
            os.write(reports, str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())
        os._exit(0)
    os.setsid()
    os.write(reports, str(os.getpid()).encode())
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in (reports, stdout, stderr):
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [cwd, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    if "OMP_NUM_THREADS" in env:
        set_threads = functools.partial(sys.modules["torch"].set_num_threads, int(env["OMP_NUM_THREADS"]))
        set_threads()
        # That made a thread pool, which torch rebuilds after a fork without a lock. Gloo's threads would race to it.
        os.register_at_fork(after_in_child=set_threads)
    util.spawnv_passfds = functools.partial(_fork_helper, util.spawnv_passfds)
    if "PYTHONPATH" in env and importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[1:2]):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    return words


def _fork_helper(spawn, path, words, kept):
    """multiprocessing's fork server and resource tracker, which the launcher starts while it has one thread."""
    code = words[-1]
    if not (isinstance(code, str) and ("multiprocessing.forkserver" in code or "multiprocessing.resource" in code)):
        return spawn(path, words, kept)
    if pid := os.fork():
        return pid
    try:
        util.spawnv_passfds = spawn
        for descriptor in set(range(3, 256)) - set(kept):
            # The objects that own these live on, and must not close a number that is in use again.
            with suppress(OSError), open(os.devnull) as nothing:  # noqa: PTH123
                os.fstat(descriptor)
                os.dup2(nothing.fileno(), descriptor)
        exec(code, {})
    finally:
        os._exit(0)


if __name__ == "__main__":
    sys.argv = _serve(socket.socket(fileno=int(sys.argv[1])))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
