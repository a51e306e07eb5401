"""NCCL's ordering over gloo's transport: each communicator has a stream, and `wait` holds back the current one."""

import functools
from collections import namedtuple

import torch.distributed as dist

from meshwright.comm import group as groups
from meshwright.comm.mesh import batch_scheduled_threads
from tests.card.streams import Event, Stream, current_stream, on_stream
from tests.card.tensors import as_it_really_is, is_on_card, state

_Transfer = namedtuple("_Transfer", "op tensor peer group")


class Work:
    def __init__(self, stream, transport):
        self._done, self.transport = Event(), transport
        with on_stream(stream):
            self._done.record()

    def wait(self):
        with as_it_really_is():
            self.transport.wait()
        current_stream().wait_event(self._done)


@functools.cache
def _stream_of(communicator, peer=None):
    return Stream(name="NCCL stream")


def _launch(name, stream, reads, writes, start):
    assert state.recording is None, "a graph may hold no exchange"
    with as_it_really_is():
        assert all(map(is_on_card, reads + writes)), "NCCL takes only CUDA tensors"
        stream.wait_stream(current_stream())
        stream.launch(name, reads, writes)
        return Work(stream, start())


def _collective(real, read, written):
    """`read` and `written` are places among the arguments."""

    def call(*args, group, async_op):
        start = functools.partial(real, *args, group=group, async_op=async_op)
        return _launch(real.__name__, _stream_of(group), [args[read]], [args[written]], start)

    return call


def _transfer(real, is_send):
    def call(tensor, peer, group, is_batched=False):
        stream = _stream_of(group) if is_batched else _stream_of(group, peer)
        sides = ([tensor], []) if is_send else ([], [tensor])
        return _launch(real.__name__, stream, *sides, functools.partial(real, tensor, peer, group))

    return call


def _join(backend, *, real=dist.init_process_group, **options):
    assert backend == "nccl"
    with batch_scheduled_threads("gloo"):
        real("gloo", **options)


def _new_group(*args, real=dist.new_group, **options):
    with batch_scheduled_threads("gloo"):
        return real(*args, **options)


REPLACEMENTS = {
    dist: {
        "init_process_group": _join,
        "new_group": _new_group,
        "get_backend": lambda group=None: "nccl",
        "all_reduce": _collective(dist.all_reduce, 0, 0),
        "reduce": _collective(dist.reduce, 0, 0),
        "all_to_all_single": _collective(dist.all_to_all_single, 1, 0),
        "isend": _transfer(dist.isend, is_send=True),
        "irecv": _transfer(dist.irecv, is_send=False),
        "P2POp": _Transfer,
        "batch_isend_irecv": lambda transfers: [op(*rest, is_batched=True) for op, *rest in transfers],
    },
    groups: {name: _collective(getattr(groups, name), 1, 0) for name in ("_all_gather", "_reduce_scatter")},
}
