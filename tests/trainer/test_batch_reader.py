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
