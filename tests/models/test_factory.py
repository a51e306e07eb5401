"""A user's own module: against plain one-process training, and what the cut refuses."""

import pkgutil

import pytest
import torch
from safetensors.torch import save_file

from meshwright import InputError, RunConfig
from meshwright.models.source import open_model_source
from meshwright.models.wrapped import skeleton, trial
from meshwright.models.wrapped.anatomy import Origin
from meshwright.ops import tiled_attention
from meshwright.ops.choice import CHOICE
from meshwright.planner.memory import peak_memory
from meshwright.spec.layout import Layout, check_layout
from meshwright.spec.params import Box, whole_box
from meshwright.spec.workload import Workload
from tests.support.cases import END, Case, assert_near_oracle, document_steps, observe, random_steps
from tests.support.memory import LiveTensors
from tests.support.program import ROOT
from tests.support.tiers import first_tier

EXAMPLE, MODULES = "examples.own_model:build", "tests.support.modules"


def built(factory, seed=0):
    torch.manual_seed(seed)
    return pkgutil.resolve_name(factory)()


def opened(name):
    return open_model_source(RunConfig(model={"factory": f"{MODULES}:{name}"}).model).spec


def case_of(factory, layout, steps=None, source=None, **keys):
    init = "pretrained" if source else "random"
    return Case(source, layout, steps or random_steps(batch=8), init=init, model={"factory": factory}, **keys).opened()


def test_the_example_is_short():
    assert len((ROOT / "examples/own_model.py").read_text().splitlines()) < 80


@pytest.mark.parametrize(
    ("layout", "mask_at"),
    [(Layout(pp=2, dp=2, zero=3, micro_batch=2), None), (Layout(tp=2, cp=2, sequence_parallel=False), END)],
    ids=str,
)
def test_the_example_equals_plain_training_from_the_same_seed(pool, layout, mask_at):
    case = case_of(EXAMPLE, layout, document_steps(), seed=3, mask_at=mask_at)
    assert_near_oracle(observe(pool, case), case.expected(built(EXAMPLE, seed=3)))


@pytest.mark.parametrize(
    "layout",
    first_tier(
        [
            Layout(pp=2, dp=2, zero=3, schedule="zero-bubble"),
            Layout(dp=2, zero=1, recompute="selective"),
            Layout(pp=4, dp=2, zero=2, schedule="interleaved", virtual_stages=2, recompute="full"),
        ],
        every=2,
    ),
    ids=str,
)
def test_layers_that_differ_with_frozen_unused_and_many_dimensional_parameters(pool, tmp_path, layout):
    module = built(factory := f"{MODULES}:unlike_layers", seed=5)
    save_file({name: tensor.clone() for name, tensor in module.state_dict().items()}, tmp_path / "model.safetensors")
    case = case_of(factory, layout, source=tmp_path)
    observed = observe(pool, case)
    assert_near_oracle(observed, case.expected(module))
    assert case.spec.frozen == [f"layers.{n}.frozen.{role}" for n in (1, 4) for role in ("weight", "bias")]
    assert observed.tensors["exp_avg"].keys() == case.spec.shapes.keys() - set(case.spec.frozen)


def test_bf16_with_an_output_layer_that_casts_its_weight(pool):
    case = case_of(factory := f"{MODULES}:fp32_logits", Layout(pp=2), precision="bf16")
    assert_near_oracle(observe(pool, case), case.expected(built(factory)), 0.1)


def test_dropout_is_the_same_in_recomputation_and_on_any_pipeline(pool):
    layouts = Layout(), Layout(pp=2, recompute="full"), Layout(pp=2, recompute="selective", schedule="zero-bubble")
    plain, *others = (observe(pool, case_of(f"{MODULES}:with_dropout", layout)) for layout in layouts)
    for other in others:
        torch.testing.assert_close(other.tensors["weight"], plain.tensors["weight"])
    without = case_of(f"{MODULES}:with_dropout", Layout()).expected(built(f"{MODULES}:with_dropout").eval())
    assert plain.grad_norms[0] != pytest.approx(without.grad_norms[0], rel=1e-2)


def _peak_on_rank(device, case):
    with LiveTensors() as live:
        mesh, trainer = case.build(device)
        batch = case.batch(mesh, 1)
        trainer.step(batch)
        return live.least_peak(lambda: trainer.step(batch), repeats=2)


@pytest.mark.slow
def test_memory_falls_as_planned(pool):
    peaks = []
    for layout in (Layout(zero=0), Layout(pp=2, zero=0), Layout(pp=2, dp=2, zero=3), Layout(pp=2, dp=4, zero=3)):
        case = case_of(f"{MODULES}:wide", layout, random_steps(1, 4, 32))
        planned = peak_memory(Workload(case.spec, 32, 4, "fp32"), layout, "cpu").total_bytes
        peaks.append(max(pool.run(layout.devices, _peak_on_rank, case)))
        assert planned == pytest.approx(peaks[-1], rel=0.05)
    assert peaks == sorted(peaks, reverse=True)


def test_a_large_module_is_built_in_pieces_that_no_order_of_reading_changes(monkeypatch):
    monkeypatch.setattr(skeleton, "SKELETON_ELEMENTS", 10**5)
    monkeypatch.setattr(skeleton, "PIECE_ELEMENTS", 10**6)
    origin, shapes = Origin("wide", factory=f"{MODULES}:wide"), opened("wide").shapes
    held = [
        param.numel() for param in skeleton.build_skeleton(origin, piece=3).module.parameters() if not param.is_meta
    ]
    assert 10**6 / 2 < sum(held) < 1.4 * 10**6 < opened("wide").parameter_count / 4

    forwards, backwards, other = (skeleton.ConstructedWeights(origin, seed) for seed in (1, 1, 2))
    values = {name: forwards(name, whole_box(shape)) for name, shape in shapes.items()}
    corner = Box(range(3, 9), range(1))
    for name in reversed(shapes):
        assert torch.equal(backwards(name, corner), values[name][3:9, :1])
    matrices = [f"layers.{n}.up.weight" for n in range(8)]
    assert len({float(values[name].sum()) for name in matrices} | {float(other.whole(n).sum()) for n in matrices}) == 16
    # nn.Linear draws uniformly, up to one over the root of its inputs.
    assert [float(values[name].std()) for name in matrices] == pytest.approx([(3 * 256) ** -0.5] * 8, rel=0.01)


def test_layers_that_are_copies_of_one_are_built_in_pieces_too(monkeypatch):
    monkeypatch.setattr(skeleton, "SKELETON_ELEMENTS", 10**5)
    monkeypatch.setattr(skeleton, "PIECE_ELEMENTS", 10**6)
    origin = Origin("copied", factory=f"{MODULES}:torch_encoder")
    module, _, prototypes = skeleton.build_skeleton(origin)
    held = skeleton.build_skeleton(origin, piece=3, keep=prototypes).module.parameters()
    assert sum(p.numel() for p in held if not p.is_meta) < sum(p.numel() for p in module.parameters()) / 3
    weights = skeleton.ConstructedWeights(origin, 1)
    deviations = [float(weights.whole(f"encoder.layers.{n}.linear1.weight").std()) for n in range(8)]
    assert deviations == pytest.approx([(3 * 256) ** -0.5] * 8, rel=0.01)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("skip_to_the_head", "does not give the logits and the gradient that it gives whole"),
        ("scaled_between_layers", "does not give the logits and the gradient that it gives whole"),
        ("gradient_damped_between_layers", "does not give the logits and the gradient that it gives whole"),
        ("looped", "its layers do not each run once"),
        ("shared_between_layers", r"layers\.2\.up\.weight is the same parameter as layers\.0\.up\.weight"),
        ("batch_norm", r"changes its own layers\.1\.1\.running_mean"),
        ("counts_in_a_buffer", r"changes its own layers\.0\.calls"),
        ("normalizes_its_weights", r"changes its own layers\.0\.up\.weight"),
        ("counts_in_an_attribute", "keeps state between calls"),
        ("skipped_by_python", "another generator"),
        ("dropout_between_layers", "Keep dropout in them"),
        ("skip_in_training_only", "passes them by"),
        ("shares_values", "shared state of a layer"),
        ("shares_values_without_a_gradient", "shared state of a layer"),
        ("shares_a_bias", "shared state of a layer"),
        ("gradient_hook", r"output\.weight has a gradient hook"),
        ("checkpointed", r"use layout\.recompute"),
        ("compiled", r"use train\.compile"),
        ("no_list", r"no layers in an nn\.ModuleList"),
        ("returns_a_loss", r"it returns \[\], and not the logits of every position"),
        ("no_module", r"returned a str, not an nn\.Module"),
        ("fails", r"cannot be built: KeyError: 'width' \(modules\.py, line \d+\)"),
        ("absent", "cannot be imported: AttributeError"),
        ("WIDTH", "Name a function or a class"),
    ],
)
def test_a_module_that_the_cut_would_change_is_refused_by_name(name, message):
    with pytest.raises(InputError, match=f"{MODULES}:{name}.*{message}"):
        opened(name)


def test_a_plan_that_changes_the_result_is_refused():
    with pytest.raises(InputError, match="layer 0 gives another result when its plan splits it 2 ways"):
        check_layout(Layout(tp=2, sequence_parallel=False), opened("wrong_plan"), 24, 8)


def test_a_module_that_sees_ahead_is_warned_of():
    assert [note for is_warning, note in opened("sees_ahead").notes(Layout()) if is_warning and "later tokens" in note]
    assert not any(is_warning for is_warning, _ in opened("with_dropout").notes(Layout()))


def test_a_loss_of_its_own_is_warned_of():
    assert [note for is_warning, note in opened("with_a_second_loss").notes(Layout()) if is_warning and "loss" in note]


def test_a_draw_that_seldom_shows_counts_as_dropout():
    assert (opened("rarely_skipped").has_dropout, opened("wide").has_dropout) == (True, False)


def test_every_layer_of_a_large_module_is_tried(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_RUN_ELEMENTS", 0)
    assert "also meet outside Meshwright's attention" in opened("recurrent_in_the_last_layer").cp_obstacle


def test_the_cost_is_traced_with_torch_s_kernels_in_a_process_that_compiles(monkeypatch):
    choices = []
    monkeypatch.setattr(CHOICE, "compile", True)
    monkeypatch.setattr(tiled_attention, "takes", lambda q: choices.append(CHOICE.compiles_on(q.device)))
    assert opened("wide").blocks[1].trace(32).is_static
    assert set(choices) == {False}
