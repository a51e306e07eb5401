"""Ways in which other trainers have completed a run and got it wrong. `observe` checks replicas bit for bit."""

from unittest.mock import patch

import pytest
import torch

from meshwright.ops.dropout import Dropout, drop, token_keys
from meshwright.parallel import vocabulary
from meshwright.spec.layout import Layout
from meshwright.spec.partition import zigzag_positions
from tests.support.cases import (
    OPTIMIZER,
    Case,
    assert_close_by_norm,
    assert_matches_oracle,
    observe,
    random_steps,
    relative_errors,
)
from tests.support.oracle import load_model, summed_loss
from tests.support.tiers import first_tier


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "layout", first_tier([Layout(tp=2), Layout(tp=3, dp=3, zero=0, sequence_parallel=False)], every=2), ids=str
)
def test_replicas_and_their_moments_stay_equal_while_clipping_fires(pool, model_folder, layout, precision):
    case = Case(model_folder("qwen3"), layout, random_steps(5, batch=3), clip=0.01, precision=precision)
    assert min(observe(pool, case).grad_norms) > 0.01


def _norm_of_all_ones(device, case):
    _, trainer = case.build(device)
    for bucket in trainer.parameters.buckets:
        for _, box, offset in bucket.plan.pieces(bucket.span):
            bucket.owned_grad[offset : offset + box.size] = 1
    return trainer.parameters.grad_norm().item()


@pytest.mark.parametrize("model", ["qwen2-tied", "qwen3"])
@pytest.mark.parametrize(
    "layout",
    [Layout(tp=4), Layout(tp=2, dp=2, zero=0), Layout(tp=2, pp=2, dp=2), Layout(pp=3, cp=2, zero=3)],
    ids=str,
)
def test_the_norm_counts_each_parameter_once(pool, model_folder, model, layout):
    unique = sum(parameter.numel() for parameter in load_model(model_folder(model)).parameters())
    norms = pool.run(layout.devices, _norm_of_all_ones, Case(model_folder(model), layout))
    assert [round(norm**2) for norm in norms] == [unique] * layout.devices


def _clip_factor_with_a_loud_stage(device, case):
    mesh, trainer = case.build(device)
    value = 100.0 if mesh.pp.index == 0 else 1.0
    for bucket in trainer.parameters.buckets:
        bucket.owned_grad.fill_(value)
    squares = sum(bucket.plan.size for bucket in trainer.parameters.buckets) * value**2
    trainer.optimizer.update(1, 1e-3, trainer.parameters.grad_norm(), skip=torch.tensor(False))
    return squares, [bucket.owned_grad[0].item() / value for bucket in trainer.parameters.buckets]


@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(pp=2, schedule="interleaved", virtual_stages=2)], ids=str)
def test_all_stages_clip_by_one_factor(pool, model_folder, layout):
    (loud, first), (quiet, second) = pool.run(
        2, _clip_factor_with_a_loud_stage, Case(model_folder("llama"), layout, clip=1.0)
    )
    assert first + second == pytest.approx([(loud + quiet) ** -0.5] * len(first + second), rel=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_the_optimizer_receives_the_clipped_gradient(pool, model_folder, precision, zero):
    case = Case(model_folder("llama"), Layout(dp=2, zero=zero), random_steps(1, batch=2), clip=0.1, precision=precision)
    first_moments = torch.cat([moment.flatten() for moment in observe(pool, case).tensors["exp_avg"].values()])
    assert first_moments.norm().item() / (1 - OPTIMIZER["betas"][0]) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("layout", [Layout(), Layout(micro_batch=6), Layout(dp=2), Layout(dp=3, pp=2)], ids=str)
def test_uneven_label_counts_are_weighted_by_token(pool, model_folder, layout):
    steps = random_steps(1, batch=6, seq_len=64)
    for labels, live in zip(steps[0][0][1], [1, 7, 30, 64, 0, 0], strict=True):
        labels[live:] = -100
    assert_matches_oracle(pool, Case(model_folder("llama"), layout, steps))


@pytest.mark.parametrize("layout", [Layout(dp=4), Layout(dp=2, cp=2), Layout(cp=4)], ids=str)
def test_a_context_rank_with_no_labels_changes_nothing(pool, model_folder, layout):
    steps = random_steps(1, batch=4)
    steps[0][0][1][:, zigzag_positions(24, 2, 1)] = -100
    assert_matches_oracle(pool, Case(model_folder("llama"), layout, steps))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_the_last_micro_batch_reaches_the_reduction_in_bf16(pool, model_folder, zero):
    steps = random_steps(1, batch=8)
    steps[0][0][1][[0, 1, 2, 4, 5, 6]] = -100
    case = Case(model_folder("llama"), Layout(dp=2, zero=zero), steps, precision="bf16")
    assert_matches_oracle(pool, case, tolerance=0.05)


@pytest.mark.parametrize(
    "layout", first_tier([Layout(), Layout(tp=2, cp=2, pp=2, zero=3, recompute="selective")], every=2), ids=str
)
def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(pool, model_folder, layout):
    case = Case(model_folder("qwen3"), layout, random_steps(1, batch=4), precision="bf16")
    exact, model = case.expected().grads, load_model(case.source).bfloat16()
    (summed_loss(model, *case.steps[0][0]) / (4 * 24)).backward()
    theirs = relative_errors({name: p.grad.float() for name, p in model.named_parameters()}, exact)
    ours = relative_errors(observe(pool, case).tensors["grad"], exact)
    assert 1e-3 < sum(ours.values()) / len(ours) < 1.1 * sum(theirs.values()) / len(theirs)
    assert max(ours.values()) < 1.5 * max(theirs.values())


def test_the_sequence_length_may_change_between_micro_batches(pool, model_folder):
    step = random_steps(1, batch=2, seq_len=16)[0] + random_steps(1, batch=2, seq_len=24)[0]
    assert_matches_oracle(pool, Case(model_folder("llama"), Layout(pp=2, cp=2), [step]))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_tied_copies_on_two_stages_stay_equal(pool, model_folder, zero):
    case = Case(model_folder("llama3-tied"), Layout(pp=2, dp=2, zero=zero), random_steps(5, batch=4), clip=1.0)
    assert_matches_oracle(pool, case)


def _rows_of_logits(device, case):
    mesh, trainer = case.build(device)
    with patch.object(vocabulary, "logit_summary", wraps=vocabulary.logit_summary) as summary:
        trainer.step(case.batch(mesh, 1))
    return [len(call.args[0]) for call in summary.call_args_list]


def test_the_loss_runs_in_chunks(pool, model_folder):
    case = Case(model_folder("llama"), Layout(tp=2, micro_batch=9), random_steps(1, batch=9, seq_len=128))
    assert_matches_oracle(pool, case)
    assert pool.run(2, _rows_of_logits, case) == [[512, 512, 128]] * 2


@pytest.fixture(scope="module")
def seeded_run(pool, model_folder):
    def run(layout, **keys):
        settings = {"dropout": 0.2, "init": "random", "seed": 7} | keys
        return observe(pool, Case(model_folder("llama-biases"), layout, random_steps(batch=4), **settings))

    return run


@pytest.mark.parametrize(
    "layout",
    first_tier(
        [
            Layout(tp=5, recompute="full"),
            Layout(tp=2, cp=2, sequence_parallel=False, recompute="selective"),
            Layout(pp=2, dp=2, zero=3, schedule="interleaved", virtual_stages=2),
            Layout(tp=2, cp=3, micro_batch=2),
            Layout(tp=2, pp=2, schedule="zero-bubble", recompute="full"),
        ],
        every=5,
    ),
    ids=str,
)
def test_a_seed_gives_the_same_weights_and_dropout_on_every_layout(seeded_run, layout):
    alone, split = seeded_run(Layout(micro_batch=4)), seeded_run(layout)
    assert_close_by_norm(split.tensors["grad"], alone.tensors["grad"])
    assert split.losses == pytest.approx(alone.losses, rel=1e-6)
    for name, initial in alone.tensors["initial"].items():
        assert torch.equal(split.tensors["initial"][name], initial), name


def test_dropout_has_an_effect_and_follows_the_seed(seeded_run):
    settings = [{"dropout": 0.0}, {}, {"seed": 8}]
    losses = [seeded_run(Layout(), init="pretrained", **keys).losses[0] for keys in settings]
    assert len({round(loss, 4) for loss in losses}) == 3


def test_dropout_is_transformers_with_the_same_masks_on_both_branches(pool, model_folder):
    case = Case(model_folder("llama-biases"), Layout(tp=2, cp=2), random_steps(1, batch=4), dropout=0.3, seed=3)
    model, ((tokens, labels),) = load_model(case.source), case.steps[0]
    for name, module in model.named_modules():
        if name.endswith(("self_attn", "mlp")):
            keys = token_keys(3, 1, name, torch.arange(4)[:, None], torch.arange(24)).flatten()
            mask = drop(torch.ones(96, 24), Dropout(0.3, keys)).view(4, 24, 24)
            last = module.o_proj if name.endswith("self_attn") else module.down_proj
            last.register_forward_hook(lambda _module, _inputs, out, mask=mask: out * mask)
    torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten()).backward()
    assert_close_by_norm(observe(pool, case).tensors["grad"], {name: p.grad for name, p in model.named_parameters()})
