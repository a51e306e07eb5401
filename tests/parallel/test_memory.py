"""Measured memory per rank falls as each axis and ZeRO stage says that it should."""

import gc
import json

import pytest

from meshwright.models.presets import PRESETS
from meshwright.spec.layout import Layout
from tests.support.cases import Case, random_steps
from tests.support.memory import LiveTensors

LAYERS, HIDDEN, MLP = 16, 64, 192
PARAMETERS = LAYERS * (HIDDEN * (3 * HIDDEN + 3 * MLP) + 2 * HIDDEN) + 2 * 64 * HIDDEN + HIDDEN


def _measure_on_rank(device, case):
    gc.collect()
    with LiveTensors() as live:
        mesh, trainer = case.build(device)
        resident, repeats = live.current, 3 if mesh.layout.dp > 1 else 1
        return resident, live.least_peak(lambda: trainer.step(case.batch(mesh, 1)), repeats)


def _added_by_each_on_rank(device, case):
    gc.collect()
    with LiveTensors() as live:
        mesh, trainer = case.build(device)
        batch = case.batch(mesh, 1)
        resident, works = (
            live.current,
            (lambda: trainer.pipeline.evaluate(batch.micro_batches), lambda: trainer.step(batch)),
        )
        return [live.least_peak(work, 1) - resident for work in works]


def test_validation_keeps_no_activations(pool, model_folder):
    case = Case(model_folder("llama", num_hidden_layers=8), Layout(pp=2, schedule="gpipe"), random_steps(1, batch=4))
    for validating, training in pool.run(2, _added_by_each_on_rank, case):
        assert 0 < validating < training / 4


@pytest.fixture(scope="module")
def measure(pool, tmp_path_factory):
    """The bytes that the heaviest rank holds between steps, and what a step adds at its peak."""
    path = tmp_path_factory.mktemp("memory") / "config.json"
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": MLP, "vocab_size": 64}
    path.write_text(json.dumps(PRESETS["tiny"] | sizes))

    def run(seq_len=256, batch=1, precision="fp32", **layout):
        case = Case(path, Layout(**layout), random_steps(1, batch, seq_len, 64), init="random", precision=precision)
        ranks = pool.run(case.layout.devices, _measure_on_rank, case)
        return max(resident for resident, _ in ranks), max(peak - resident for resident, peak in ranks)

    return run


@pytest.mark.slow
def test_each_zero_stage_shards_what_it_promises(measure):
    results = [measure(seq_len=4, batch=4, precision="bf16", dp=4, zero=zero) for zero in range(4)]
    # bf16 weights 2, fp32 gradient 4, and fp32 master and moments 12.
    assert [resident / PARAMETERS for resident, _ in results] == pytest.approx([18, 9, 6, 4.5], rel=0.02)
    # Whatever is made whole for a moment is a few blocks' worth, and never the model.
    assert max(added for _, added in results) < 8 * 4 * PARAMETERS / LAYERS


@pytest.mark.slow
def test_no_whole_gradient_waits_through_the_next_forward_pass(measure):
    one, two = (measure(batch=batch, dp=2, zero=2)[1] for batch in (2, 4))
    assert two - one < 4 * 64 * HIDDEN / 2  # Half of the embedding's gradient, which is the last to be reduced.


def test_zero_shards_over_context_ranks_too(measure):
    resident, _ = measure(seq_len=4, batch=2, dp=2, cp=2, zero=3)
    assert resident / PARAMETERS == pytest.approx(16 / 4, rel=0.02)


@pytest.mark.slow
def test_each_axis_divides_weights_or_activations(measure):
    state, activations = measure()
    assert state / PARAMETERS == pytest.approx(16, rel=0.01)

    def shares(**layout):
        resident, added = measure(**layout)
        return resident / state, added / activations

    assert shares(tp=4) == pytest.approx((1 / 4, 1 / 4), rel=0.1)
    assert shares(cp=4, zero=0) == pytest.approx((1, 1 / 4), rel=0.1)
    # The backward pass works in about one more layer's worth, whatever the number of layers.
    assert shares(pp=4) == pytest.approx((1 / 4, (LAYERS / 4 + 1) / (LAYERS + 1)), rel=0.1)
    # Without sequence parallelism the stream's four tensors a layer stay whole, beside what the matrices split.
    split = 3 * HIDDEN + 3 * MLP
    whole_stream = (4 * HIDDEN + split / 4) / (4 * HIDDEN + split)
    assert shares(tp=4, sequence_parallel=False)[1] == pytest.approx(whole_stream, rel=0.1)


def test_recomputation_keeps_what_it_promises(measure):
    none, selective, full = (measure(recompute=mode)[1] for mode in ("none", "selective", "full"))
    per_token = 4 * 256 * LAYERS
    assert none == pytest.approx(per_token * (7 * HIDDEN + 3 * MLP), rel=0.1)
    assert none - selective == pytest.approx(per_token * (2 * HIDDEN + MLP), rel=0.1)
    assert full < per_token * HIDDEN + 3 * none / LAYERS


def test_1f1b_holds_as_many_micro_batches_as_stages_and_gpipe_holds_all(measure):
    one = measure(seq_len=64, pp=2)[1]
    assert measure(seq_len=64, pp=2, batch=6)[1] / one == pytest.approx(2, rel=0.15)
    assert measure(seq_len=64, pp=2, batch=6, schedule="gpipe")[1] / one == pytest.approx(6, rel=0.15)
