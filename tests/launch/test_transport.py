"""What the transports do to a rank's process, and what their errors are taken for."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from meshwright.comm.group import Pending, _Exchange
from meshwright.comm.ledger import Ledger, Traffic
from meshwright.launch import rendezvous
from meshwright.launch.failure import Failure


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("ncclUnhandledCudaError: Last error:\nCuda failure 2 'out of memory'", "lasting", "ran out of memory"),
        ("ncclUnhandledCudaError: Last error:\nFailed to CUDA calloc 6291456 bytes", "lasting", "ran out of memory"),
        ("ncclInvalidUsage: Duplicate GPU detected", "crash", "Duplicate GPU detected"),
        ("ncclRemoteError: A call failed possibly due to a network error", "echo", "lost contact"),
    ],
)
def test_only_a_lost_peer_is_lost_contact(text, kind, message):
    def wait():
        raise dist.DistBackendError(text)

    exchange = _Exchange(Ledger(), "tp 0", Traffic("tp", "all_gather", "layers"))
    with pytest.raises(Exception, match=text[-9:]) as caught:
        Pending(torch.zeros(1), [SimpleNamespace(wait=wait)], exchange).wait()
    failure = Failure.of(caught.value, 3)
    assert (failure.kind, message in failure.message) == (kind, True)


def test_dns_is_off_only_while_a_rank_connects(monkeypatch):
    def attempts(*_, **__):
        return ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int))(("__res_state", ctypes.CDLL(None)))()[1]

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(dist, "TCPStore", attempts)
    assert rendezvous.connect_on_loopback(1) == 0 < attempts()
    assert set(os.environ) == {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


def _policies(device):
    dist.barrier()
    threads = [task for task in Path("/proc/self/task").iterdir() if "gloo" in (task / "comm").read_text()]
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(task.name)) for task in threads}


def test_gloo_s_threads_do_not_preempt_and_the_rank_is_scheduled_as_before(pool):
    assert pool.run(2, _policies) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2
