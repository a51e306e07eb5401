"""A function's kernels, recorded once and then launched all at once."""

from collections.abc import Callable

import torch


def run_and_record(function: Callable[[], None]) -> Callable[[], None]:
    """Run `function` once, and return what does its work on the device again, on the same memory.

    The run compiles the kernels and lets the libraries choose theirs, which may not happen while recording.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    # NCCL's watchdog and a checkpoint's writer ask the device about their events meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph.replay
