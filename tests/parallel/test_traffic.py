"""The ledger shows the traffic that each axis is known for, and no more."""

import pytest

from meshwright.comm.ledger import Traffic
from meshwright.models.source import open_model_source
from meshwright.spec.layout import Layout
from tests.support.cases import Case, observe, random_steps
from tests.support.tiers import first_tier

LAYERS, MICRO_BATCHES, SEQ_LEN, HIDDEN = 5, 4, 24, 24
STREAM_BYTES = SEQ_LEN * HIDDEN * 4


@pytest.fixture
def ledgers(pool, model_folder):
    def run(precision="fp32", **keys):
        layout = Layout(**keys)
        steps = random_steps(batch=MICRO_BATCHES * layout.dp)
        return observe(pool, Case(model_folder("llama"), layout, steps, precision=precision)).ledgers

    return run


def calls_over(ledger, group):
    return {(kind.operation, kind.purpose): count for kind, count in ledger.calls.items() if kind.group == group}


def test_one_process_exchanges_nothing(ledgers):
    assert ledgers()[0].calls == {}


def test_plain_tensor_parallelism_has_four_all_reduces_a_layer(ledgers):
    for ledger in ledgers(tp=2, sequence_parallel=False):
        assert calls_over(ledger, "tp") == {
            ("all_reduce", "layers"): 4 * LAYERS * MICRO_BATCHES,
            ("all_reduce", "embedding"): MICRO_BATCHES,
            ("all_reduce", "output"): MICRO_BATCHES,
            ("all_gather", "loss"): MICRO_BATCHES,
            ("all_reduce", "copies"): 1,
        }
        assert ledger.bytes[Traffic("tp", "all_reduce", "layers")] == 4 * LAYERS * MICRO_BATCHES * STREAM_BYTES


@pytest.mark.parametrize(
    ("recompute", "scatters", "gathers"), first_tier([("none", 4, 6), ("selective", 4, 6), ("full", 5, 8)], every=3)
)
def test_sequence_parallelism_scatters_and_gathers_instead(ledgers, recompute, scatters, gathers):
    calls = calls_over(ledgers(tp=2, recompute=recompute)[0], "tp")
    assert ("all_reduce", "layers") not in calls
    assert calls["reduce_scatter", "layers"] == scatters * LAYERS * MICRO_BATCHES
    assert calls["all_gather", "layers"] == gathers * LAYERS * MICRO_BATCHES


@pytest.mark.parametrize("cp", [2, 4])
def test_the_ring_makes_one_hop_fewer_than_it_has_ranks(ledgers, cp):
    hops = (cp - 1) * LAYERS * MICRO_BATCHES
    for ledger in ledgers(cp=cp):
        assert calls_over(ledger, "cp") == {("send", what): hops for what in ("kv", "kv again", "kv gradients")}
        assert ledger.bytes[Traffic("cp", "send", "kv")] == hops * 2 * (SEQ_LEN // cp) * 3 * 8 * 4


@pytest.mark.parametrize(("schedule", "virtual_stages"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_one_tensor_crosses_each_boundary_each_way(ledgers, schedule, virtual_stages):
    ranks = ledgers(pp=3, schedule=schedule, virtual_stages=virtual_stages)
    crossings = (3 * virtual_stages - 1) * MICRO_BATCHES
    for purpose in ("activations", "gradients"):
        assert sum(ledger.calls[Traffic("pp", "send", purpose)] for ledger in ranks) == crossings
        assert sum(ledger.bytes[Traffic("pp", "send", purpose)] for ledger in ranks) == crossings * STREAM_BYTES


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_gradients_are_reduced_in_fp32_once_a_step_until_zero_2(ledgers, model_folder, zero):
    parameters = open_model_source(Case(model_folder("llama"), Layout()).config().model).spec.parameter_count
    ledger = ledgers(dp=2, zero=zero, precision="bf16")[0]
    reduction = Traffic("data", "reduce_scatter" if zero else "all_reduce", "gradients")
    gather = Traffic("data", "all_gather", "weights")
    reductions, matrix_buckets = (1 if zero < 2 else MICRO_BATCHES), LAYERS + 2
    assert {kind for kind in ledger.calls if kind.group == "data"} == ({reduction, gather} if zero else {reduction})
    assert ledger.calls[reduction] == reductions * matrix_buckets + 1
    assert ledger.bytes[reduction] == pytest.approx(reductions * 4 * parameters, rel=0.02)
    if zero < 3:
        assert ledger.bytes[gather] == pytest.approx(2 * parameters * bool(zero), rel=0.02)
    else:
        assert MICRO_BATCHES < ledger.bytes[gather] / (2 * parameters) < 2 * MICRO_BATCHES
