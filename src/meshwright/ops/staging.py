"""Copies of flat fp32 device buffers in host memory that is set aside once and reused."""

import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor


def _host_floats(count: int, pinned: bool, pages: mmap.mmap | None, offset: int) -> Tensor:
    """The pages are taken now: a host without room should fail at the start, not hours in."""
    if not count or not (pinned or pages):
        return torch.zeros(count)
    # torch's allocator of pinned memory rounds every block up to a power of two, so we pin pages of our own.
    pages = pages or mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(pages, dtype=torch.float32).zero_()
    if not pinned:
        return whole[offset // 4 :]
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(whole.data_ptr(), whole.nbytes, 0))
    floats = whole[offset // 4 :]
    # The finalizer holds `pages`, so that they are unpinned before they are unmapped.
    unpin = weakref.finalize(floats, lambda address, _: runtime.cudaHostUnregister(address), whole.data_ptr(), pages)
    unpin.atexit = False
    return floats


class HostCopies:
    """On CUDA the memory is pinned, and the copy runs on a stream of its own beside the next step's passes."""

    def __init__(
        self, sources: Sequence[Tensor], device: torch.device, pages: mmap.mmap | None = None, offset: int = 0
    ) -> None:
        """Given `pages`, the copies fill those from that byte on."""
        on_cuda = device.type == "cuda"
        self._sources = sources
        sizes = [len(source) for source in sources]
        self._memory = _host_floats(sum(sizes), on_cuda, pages, offset)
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
