"""A micro-batch's forward and backward pass as one CUDA graph, for a model so small that launches set its pace.

A graph holds no exchange, so the model must be whole on each rank, and nothing in it may depend on the step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from meshwright.parallel.block import MicroBatch, Rank
from meshwright.parallel.zero import Visit


class _Recording(NamedTuple):
    batch: MicroBatch
    replay: Callable[[], None]


class GraphedPasses:
    """It stands in for a `Pipeline` of one stage."""

    def __init__(self, rank: Rank) -> None:
        blocks, parameters = len(rank.model.blocks), rank.parameters
        self._rank, self._blocks, self._parameters = rank, blocks, parameters
        self._reads = [Visit(block, True, False, False) for block in range(blocks)]
        self._additions = [Visit(block, False, True, True) for block in reversed(range(blocks))]
        self._loss_sum = parameters.buckets[0].master.new_zeros((), dtype=torch.float64)
        # On the device, because a graph cannot change its constants.
        self._loss_scale = self._loss_sum.new_zeros((), dtype=torch.float32)
        self._recording: _Recording | None = None

    def run(self, micro_batches: Sequence[MicroBatch], loss_scale: float) -> Tensor:
        self._parameters.begin_step(self._reads + self._additions)
        self._loss_sum.zero_()
        self._loss_scale.fill_(loss_scale)
        self._exchange(self._reads)
        for batch in micro_batches:
            assert batch.documents is None, "a graph cannot change the boundaries of its attention"
            if self._recording is None:
                own = replace(batch, tokens=batch.tokens.clone(), labels=batch.labels.clone())
                self._recording = _Recording(own, run_and_record(partial(self._forward_and_backward, own)))
            else:
                self._recording.batch.tokens.copy_(batch.tokens)
                self._recording.batch.labels.copy_(batch.labels)
                self._recording.replay()
        self._exchange(self._additions)
        return self._loss_sum.clone()

    def _exchange(self, visits: list[Visit]) -> None:
        """Visits without work: all that is left of them is ZeRO's traffic."""
        for visit in visits:
            with self._parameters.visit(visit):
                pass

    def _forward_and_backward(self, batch: MicroBatch) -> None:
        # A replay runs no Python, so the fp8 casts of the weights must be part of the graph.
        for bucket in self._parameters.buckets:
            bucket.operands.clear()
        flow, saved = batch.tokens, []
        for index in range(self._blocks - 1):
            flow, kept = self._rank.block(index).forward(flow, batch)
            saved.append(kept)
        del kept
        loss, flow = self._rank.block(self._blocks - 1).loss_and_gradient(flow, batch, cast(float, self._loss_scale))
        self._loss_sum += loss
        for index in reversed(range(self._blocks - 1)):
            flow = self._rank.block(index).backward(flow, saved.pop(), batch, None)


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
