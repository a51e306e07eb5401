"""Running the program as a user would, with a time limit, and checking that it leaves no process behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.support.warm import WarmProcess, usual_environment

ROOT = Path(__file__).parents[2]
MESHWRIGHT = (sys.executable, "-m", "meshwright")
# Without attempts, torch's look-ups of loopback addresses stay on this machine, and cannot stall a test.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
_TAG = "MESHWRIGHT_TEST_PROGRAM"


class Program:
    """A command in the background. `python -m` is forked from a warm server.

    `cold` starts it afresh, for an environment that Python or torch reads as it loads. `console` is a file to take
    both of its streams.

    Its descendants are known by their session or by a tag in their environment, even as orphans.
    """

    def __init__(self, *words, env=None, cwd=None, cold=False, console=None):
        self._tag, words = uuid.uuid4().hex, list(map(str, words))
        self._out, self._err = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        network = ON_LOOPBACK if "torch.distributed.run" in words else {}
        env = {**usual_environment(), **network, "CUDA_VISIBLE_DEVICES": "", **(env or {}), _TAG: self._tag}
        where = {"stdout": console or self._out, "stderr": console or self._err, "env": env, "cwd": cwd}
        if words[:2] == [sys.executable, "-m"] and not cold and not console:
            self.process = WarmProcess(words, **where)
        else:
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True, **where)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._out.close()
        self._err.close()

    def processes(self):
        return [process for process in psutil.process_iter(["environ", "status"]) if self._owns(process)]

    def _owns(self, process):
        with suppress(ProcessLookupError):
            is_tagged = (process.info["environ"] or {}).get(_TAG) == self._tag
            is_alive = process.info["status"] != psutil.STATUS_ZOMBIE
            return is_alive and (is_tagged or os.getsid(process.pid) == self.process.pid)

    def ranks(self):
        """The youngest generation of processes, in the order of their start."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        depth = {process: len(process.parents()) for process in family}
        return sorted((p for p in family if depth[p] == max(depth.values())), key=lambda process: process.pid)

    def wait_until(self, condition, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert self.process.poll() is None or condition(), f"the program ended early:\n{self._read(self._err)}"
            assert time.monotonic() < deadline, f"timed out:\n{self._read(self._err)}"
            time.sleep(0.02)

    def finish(self, status=0, timeout_s=180):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        self.stdout, self.stderr = self._read(self._out), self._read(self._err)
        assert status in (self.process.returncode, None), f"status {self.process.returncode}:\n{self.stderr}"
        deadline = time.monotonic() + 10
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.processes() == []
        return self

    @staticmethod
    def _read(file):
        file.seek(0)
        return file.read()


def run(*words, status=0, **keys):
    with Program(*words, **keys) as program:
        return program.finish(status)


def torchrun(port, nodes, node_rank, nproc, *options):
    """The words before a script or `-m meshwright`, for one node of a job on loopback."""
    where = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    sizes = [f"--nnodes={nodes}", f"--node-rank={node_rank}", f"--nproc-per-node={nproc}"]
    return [sys.executable, "-m", "torch.distributed.run", *where, *sizes, *options]


def srun_tasks(count):
    """The environment of each task of a Slurm step."""
    step = {"SLURM_STEP_NUM_TASKS": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [ON_LOOPBACK | step | {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)} for n in range(count)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_lines(path):
    """The complete lines of a JSON Lines file that may be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def save_tokens(path, count, vocab=101):
    np.save(path, np.random.default_rng(0).integers(vocab, size=count, dtype=np.uint16))
    return path


def planted(folder, *lines, setup=""):
    """An environment in which every rank runs `lines` before each step. They may use `step`, `rank` and `trainer`.

    Every process runs `setup` as it starts.
    """
    (folder / "sitecustomize.py").write_text(
        "import os, time, torch\n"
        f"{setup}\n"
        "from meshwright.trainer.step import Trainer\n"
        "def planted_step(trainer, batch, real_step=Trainer.step):\n"
        "    step, rank = batch.step, trainer._mesh.rank\n"
        + "".join(f"    {line}\n" for line in lines)
        + "    return real_step(trainer, batch)\n"
        "Trainer.step = planted_step\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
