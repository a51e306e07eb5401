import threading
from types import SimpleNamespace

import pytest
import torch

from meshwright.data.sample.stream import Stream
from meshwright.trainer import batch


def test_the_next_batch_is_read_unasked_in_another_thread_and_its_error_waits_for_its_step(monkeypatch):
    reads, has_failed = [], threading.Event()

    def read_batch(mesh, samples, positions, step, mask_at):
        reads.append((step, positions, threading.current_thread() is threading.main_thread()))
        if step == 3:
            has_failed.set()
            raise OSError("stale")
        return step

    monkeypatch.setattr(batch, "read_batch", read_batch)
    with batch.BatchReader(
        SimpleNamespace(device=torch.device("cpu")), Stream(SimpleNamespace(sources=[]), 4), None, last_step=4
    ) as reader:
        assert [reader.read(1), reader.read(2)] == [1, 2]
        assert has_failed.wait(10)
        with pytest.raises(OSError, match="stale"):
            reader.read(3)
        assert reader.read(4) == 4
    assert reads == [(step, range(4 * step - 4, 4 * step), False) for step in (1, 2, 3, 4)]


def test_from_an_object_store_eight_steps_are_read_at_once_and_none_beyond_the_last(monkeypatch):
    reads, together = [], threading.Barrier(8)

    def read_batch(mesh, samples, positions, step, mask_at):
        reads.append(step)
        return step <= 8 and together.wait(10), step

    monkeypatch.setattr(batch, "read_batch", read_batch)
    source = SimpleNamespace(corpus=SimpleNamespace(shards=[SimpleNamespace(is_remote=True)]))
    stream = Stream(SimpleNamespace(sources=[source]), 4)
    with batch.BatchReader(SimpleNamespace(device=torch.device("cpu")), stream, None, last_step=11) as reader:
        assert [reader.read(step)[1] for step in range(1, 12)] == list(range(1, 12))
    assert sorted(reads) == list(range(1, 12))
