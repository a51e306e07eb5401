"""Real ranks, started once and reused by many tests."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import nullcontext
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

from meshwright.comm.mesh import join_world, leave_world
from meshwright.launch.forkserver import end_with_parent, without_main_module
from meshwright.launch.rendezvous import loopback_interface
from meshwright.ops.choice import CHOICE
from meshwright.ops.device import keep_freed_memory
from tests.card import emulated_card

# A rank keeps the memory that it frees, and a few that once held a real model would fill the machine.
_MOST_KEPT_BYTES = 2**30


class RankPool:
    """`device` is cpu, cuda or emulated.

    On CUDA the ranks share the first card, which NCCL accepts when each claims to be another host.
    """

    def __init__(self, device="cpu", timeout_s=120):
        self.device, self.timeout_s = device, timeout_s
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            ["pytest", "torch._dynamo", "meshwright.launch.local", "meshwright.launch.training"]
        )
        self._workers = []

    def run(self, size, function, *args):
        """What `function(device, *args)` returns on each rank of a new world. It must be a module's own function."""
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, len(self._workers), self.device), daemon=True)
            with without_main_module():
                process.start()
            theirs.close()
            self._workers.append((process, ours))
        pipes = [pipe for _, pipe in self._workers[:size]]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for pipe in pipes:
                    pipe.send_bytes(pickle.dumps((f"{folder}/store", size, function, args)))
                results = self._collect(pipes)
            except BaseException:
                self.close()
                raise
        kept = max(psutil.Process(process.pid).memory_info().rss for process, _ in self._workers[:size])
        if self.device != "cuda" and kept > _MOST_KEPT_BYTES:
            self.close()
        return results

    def _collect(self, pipes):
        results, deadline = {}, time.monotonic() + self.timeout_s
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish in {self.timeout_s} s"
            for pipe in ready:
                failed, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert not failed, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []


def _serve(pipe, rank, device_type):
    end_with_parent()
    gc.freeze()
    keep_freed_memory()
    torch.set_num_threads(1)
    interface = loopback_interface()
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_HOSTID=f"test-rank-{rank}")
    device = torch.device("cpu") if device_type == "cpu" else torch.device("cuda", 0)
    with emulated_card() if device_type == "emulated" else nullcontext():
        _answer_calls(pipe, rank, device, device_type)


def _answer_calls(pipe, rank, device, device_type):
    while True:
        try:
            path, size, function, args = pickle.loads(pipe.recv_bytes())
            if device_type == "cuda":
                torch.compiler.reset()
            CHOICE.reset()
            join_world(dist.FileStore(path, size), rank, size, device)
            result = function(device, *args)
            dist.barrier()
            leave_world()
            # Plain pickle: torch would send tensors through shared memory, with a descriptor for each.
            pipe.send_bytes(pickle.dumps((False, result)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((True, traceback.format_exc())))
