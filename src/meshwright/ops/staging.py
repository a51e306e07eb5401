"""Copies of flat fp32 device buffers in host memory that is set aside once and reused."""

import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor


def _host_zeros(count: int, dtype: torch.dtype, pinned: bool) -> Tensor:
    """The pages are taken now: a host without room should fail at the start, not hours in."""
    if not pinned or not count:
        return torch.zeros(count, dtype=dtype)
    # torch's allocator of pinned memory rounds every block up to a power of two, so we pin pages of our own.
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    zeros, runtime = torch.frombuffer(pages, dtype=dtype).zero_(), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(zeros.data_ptr(), zeros.nbytes, 0))
    # The finalizer holds `pages`, so that they are unpinned before they are unmapped.
    unpin = weakref.finalize(zeros, lambda address, _: runtime.cudaHostUnregister(address), zeros.data_ptr(), pages)
    unpin.atexit = False
    return zeros


class HostCopies:
    """On CUDA the memory is pinned, and the copy runs on a stream of its own beside the next step's passes."""

    def __init__(self, sources: Sequence[Tensor], device: torch.device) -> None:
        on_cuda = device.type == "cuda"
        self._sources = sources
        sizes = [len(source) for source in sources]
        self._memory = _host_zeros(sum(sizes), torch.float32, pinned=on_cuda)
        self.copies = self._memory.split(sizes)
        self._cuda = (torch.cuda.Stream(device), torch.cuda.Event(blocking=True)) if on_cuda else None

    def start(self) -> None:
        if self._cuda is None:
            self._copy()
            return
        stream, done = self._cuda
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._copy()
            done.record()

    def before_sources_change(self) -> None:
        """Holds back what the current stream does next, and not the host."""
        if self._cuda:
            torch.cuda.current_stream().wait_event(self._cuda[1])

    def wait(self) -> None:
        """From any thread."""
        if self._cuda:
            self._cuda[1].synchronize()

    def _copy(self) -> None:
        for copy, source in zip(self.copies, self._sources, strict=True):
            copy.copy_(source, non_blocking=True)
