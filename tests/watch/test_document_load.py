"""The pace watchers under the document mask, on simulated timings of an accelerator."""

import numpy as np
import pytest

from meshwright import RunConfig
from meshwright.models.source import open_model_source
from meshwright.watch.pace import PaceWatcher, relative_load
from meshwright.watch.timings import Timings

MODEL, SEQ_LEN = open_model_source(RunConfig(model={"source": "llama3-8b"}).model).spec, 131_072
LAYER_MACS = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336)


def findings(keys_per_query, attention_cost, knows_the_load=True, slowness=lambda step: 1):
    watcher, found = PaceWatcher([[0, 1]], "cuda"), []
    for step in range(1, 33):
        keys = np.array(keys_per_query(step), dtype=float)
        attention = attention_cost * 2 * MODEL.heads * MODEL.head_dim * keys
        own_s = (1 + attention / LAYER_MACS) * slowness(step)
        timings = np.array([Timings(compute=seconds, own=seconds) for seconds in own_s])
        loads = relative_load(MODEL, SEQ_LEN, keys) if knows_the_load else None
        if window := watcher.add(step, own_s.max(), timings, loads):
            found += watcher.judge(window)
    return [finding.kind for finding in found]


@pytest.mark.parametrize("attention_cost", [1, 2.8])
@pytest.mark.parametrize(
    ("keys_per_query", "alarm"),
    [(lambda _: [10_000, 30_000], "straggler"), (lambda step: [2_000 if step <= 16 else 40_000] * 2, "slowdown")],
)
def test_longer_documents_are_no_alarm(keys_per_query, alarm, attention_cost):
    assert findings(keys_per_query, attention_cost, knows_the_load=False) == [alarm]
    assert findings(keys_per_query, attention_cost) == []


@pytest.mark.parametrize(
    ("slowness", "alarm"),
    [(lambda _: np.array([1, 1.3]), "straggler"), (lambda step: 1 + 0.3 * (step > 16), "slowdown")],
)
def test_a_slow_device_is_still_found(slowness, alarm):
    assert findings(lambda step: [900 + 50 * (step % 3), 1000], 2.8, slowness=slowness) == [alarm]
