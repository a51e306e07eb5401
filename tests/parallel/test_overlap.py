"""Exchanges are posted early and waited for late, with computation in between. No clock is involved."""

from unittest.mock import patch

import pytest
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.comm import group
from meshwright.spec.layout import Layout
from tests.support.cases import Case, random_steps

LAYERS = 5


class _Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "mm" in func.__name__ or "attention" in func.__name__
        return func(*args, **(kwargs or {}))


def _products_during_each_exchange(device, case):
    """By purpose: how many matrix products ran between an exchange's posting and the first wait for its work."""
    mesh, trainer = case.build(device)
    products, spans, latest, enter = _Products(), {}, [None], mesh.ledger.enter

    class Timed:
        def __init__(self, work):
            self.work, self.purpose, self.posted_at = work, latest[0], products.count

        def wait(self):
            spans.setdefault(self.purpose, []).append(products.count - self.posted_at)
            self.work.wait()

    def entering(channel, traffic):
        latest[0] = traffic.purpose
        enter(channel, traffic)

    def timed(function):
        def call(*args, **keys):
            works = function(*args, **keys)
            return [Timed(works[0]), *works[1:]] if isinstance(works, list) else Timed(works)

        return call

    mesh.ledger.enter = entering
    posts = {name: timed(getattr(dist, name)) for name in ("all_reduce", "all_to_all_single", "batch_isend_irecv")}
    with patch.multiple(dist, **posts), patch.object(group, "_all_gather", timed(group._all_gather)), products:
        trainer.step(case.batch(mesh, 1))
    return spans


def spans_of(pool, model_folder, layout):
    case = Case(model_folder("llama"), layout, random_steps(1, batch=layout.dp))
    return pool.run(layout.devices, _products_during_each_exchange, case)[0]


def test_the_next_kv_block_travels_while_this_one_is_computed(pool, model_folder):
    spans = spans_of(pool, model_folder, Layout(cp=3))
    assert set(spans["kv"]) == set(spans["kv again"]) == {1}


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_reductions_and_gathers_travel_behind_other_layers(pool, model_folder, zero):
    spans = spans_of(pool, model_folder, Layout(dp=2, zero=zero))
    # A layer has five products forward and nine backward. Only the ends of a step have nothing to hide behind.
    assert sum(span >= 9 for span in spans["gradients"]) >= LAYERS
    if zero:
        assert sum(span >= 5 for span in spans["weights"]) >= (2 * LAYERS - 1 if zero == 3 else LAYERS)


def test_all_but_one_chunk_of_each_tensor_exchange_travels_behind_a_product(pool, model_folder):
    whole, chunked = (spans_of(pool, model_folder, Layout(tp=2, tp_chunks=chunks))["layers"] for chunks in (1, 3))
    # Of a layer's ten exchanges, four are hidden behind another product even when they are whole.
    assert (len(whole), whole.count(0)) == (10 * LAYERS, 6 * LAYERS)
    assert (len(chunked), chunked.count(0)) == (30 * LAYERS, 6 * LAYERS)


@pytest.mark.parametrize("zero", [1, 3])
def test_the_sum_over_replicas_travels_behind_other_layers_too(pool, model_folder, zero):
    spans = spans_of(pool, model_folder, Layout(dp=4, zero=zero, zero_group=2))
    assert sum(span >= 9 for span in spans["gradients"]) >= 2 * LAYERS - 1
