"""Copies of device buffers in host memory that is set aside once and reused."""

from collections.abc import Sequence

import torch
from torch import Tensor


class HostCopies:
    """On CUDA the memory is pinned, and the copy runs on a stream of its own beside the next step's passes."""

    def __init__(self, sources: Sequence[Tensor], device: torch.device) -> None:
        on_cuda = device.type == "cuda"
        self._sources = sources
        # Zeros, so that the pages are taken now: a host without room should fail at the start, not hours in.
        self.copies = [torch.zeros(source.shape, dtype=source.dtype, pin_memory=on_cuda) for source in sources]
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
