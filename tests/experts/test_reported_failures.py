"""The ways in which other trainers' mixtures of experts have failed, one test for each public report.

The fifteenth, a routing bias that is rounded to bf16, is in test_runs.py, and the kernels' two are in tests/gpu too.
"""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from meshwright.parallel import routing
from meshwright.spec.layout import Layout
from tests.support import cases
from tests.support.balancing import Balancer
from tests.support.cases import Case, assert_close_by_norm, assert_matches_balanced_oracle, observe, random_steps
from tests.support.mixtures import BIAS, NONE, SEQUENCE
from tests.support.oracle import load_model
from tests.support.tiers import first_tier

STEPS = random_steps(batch=4, seq_len=16)


def exact(pool, folder, layout, moe=NONE, steps=STEPS, **more):
    return assert_matches_balanced_oracle(pool, Case(folder, layout, steps, moe=moe, **more).opened())


def test_1_expert_gradients_are_not_scaled_by_ep(pool, mixture):
    """NVIDIA/Megatron-LM#5956: the mean ran over an expert's replicas, though all ranks' tokens had fed it."""
    exact(pool, mixture("mixtral"), Layout(dp=4, ep=2))


def test_2_experts_without_replicas_under_zero_3(pool, mixture):
    """pytorch/pytorch#167178: a shard group of one skipped its divisor."""
    exact(pool, mixture("mixtral"), Layout(dp=2, ep=2, zero=3))


def test_3_the_clip_norm_counts_every_expert_once_under_tp(pool, mixture):
    """NVIDIA/Megatron-LM#5916: experts were taken for tensor-parallel duplicates."""
    assert min(exact(pool, mixture("mixtral"), Layout(tp=2, dp=2, ep=2), clip=0.1).grad_norms) > 0.1


def test_4_the_gradient_reaches_everything_before_the_router(pool, mixture):
    """huggingface/transformers#48205: each rank's router gradient was never summed."""
    exact(pool, mixture("qwen2-moe"), Layout(tp=2, ep=2, sequence_parallel=False))


def _with_memory_full_of_nan(device, case):
    # In this mode torch fills whatever it leaves uninitialized.
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3).isnan().all()
        return cases.train_on_rank(device, case)
    finally:
        torch.use_deterministic_algorithms(False)


def test_5_no_unwritten_row_is_read(pool, mixture):
    """pytorch/pytorch#193633: rows that a grouped GEMM leaves unwritten gave NaN from step 2 on."""
    with patch.object(cases, "train_on_rank", _with_memory_full_of_nan):
        exact(pool, mixture("qwen3-moe", router="starving"), Layout(tp=3, ep=3))


@pytest.mark.parametrize(
    ("model", "zero"), first_tier([("mixtral", 3), ("mixtral", 0), ("qwen2-moe", 2), ("olmoe", 3)], every=4)
)
def test_6_and_7_an_empty_expert_and_a_rank_that_gets_no_token(pool, mixture, model, zero):
    """pytorch/pytorch#172439: garbage for a gradient. deepspeedai/DeepSpeed#5066: no gradient, and a hang."""
    observed = exact(pool, mixture(model, router="starving"), Layout(dp=4, ep=2, zero=zero))
    assert [layer[-3:] for load, *_ in observed.routing for layer in load] == [[0] * 3] * 2 * len(
        observed.routing[0][0]
    )
    assert not observed.tensors["grad"]["model.layers.0.mlp.experts.down_proj"][-3:].any()


@pytest.mark.parametrize(
    "layout",
    first_tier(
        [Layout(tp=2, cp=2, ep=2), Layout(dp=2, micro_batch=2), Layout(micro_batch=4), Layout(micro_batch=1)], every=4
    ),
    ids=str,
)
def test_8_9_and_10_the_gradient_of_the_balance_loss_alone(pool, mixture, layout):
    """NVIDIA-NeMo/Automodel#1412 and #3359, NVIDIA/Megatron-LM#5047: lost, or scaled by dp, micro-batches, tp or cp."""
    folder, sides = mixture("qwen3-moe"), []
    for moe in (SEQUENCE, NONE):
        case, module = Case(folder, layout, STEPS[:1], moe=moe), load_model(folder)
        sides.append((observe(pool, case).tensors["grad"], case.expected(module, Balancer(module, **moe)).grads))
    routers = [name for name in sides[0][0] if name.endswith("mlp.gate.weight")]
    ours, theirs = ({name: a[name] - b[name] for name in routers} for a, b in zip(*sides, strict=True))
    assert min(grad.norm() for grad in theirs.values()) > 1e-3
    assert_close_by_norm(ours, theirs)


@pytest.mark.parametrize(
    "layout", first_tier([Layout(cp=2, ep=2, micro_batch=4), Layout(dp=2, ep=2)], every=2), ids=str
)
def test_11_sequences_with_unequal_numbers_of_counted_tokens(pool, mixture, layout):
    """NVIDIA/Megatron-LM#7213: running counts were divided as if all micro-batches held equally many."""
    padded = torch.arange(16) >= torch.tensor([16, 3, 0, 9])[:, None]
    steps = [[(tokens, labels.masked_fill(padded, -100))] for ((tokens, labels),) in STEPS]
    exact(pool, mixture("mixtral"), layout, SEQUENCE, steps)


def _choosing_only_once(device, case):
    with patch.object(routing, "top_k", wraps=routing.top_k) as top_k:
        result = cases.train_on_rank(device, case)
    layers, micro_batches = len(case.spec.experts.blocks), case.layout.accumulation(len(case.steps[0][0][0]))
    assert top_k.call_count == len(case.steps) * layers * micro_batches
    return result


@pytest.mark.parametrize(
    ("model", "recompute"),
    first_tier(
        [(model, mode) for model in ("mixtral", "qwen2-moe", "olmoe") for mode in ("full", "selective")], every=6
    ),
)
def test_12_and_13_recomputation_neither_chooses_nor_counts_again(pool, mixture, model, recompute):
    """NVIDIA-NeMo/Automodel#3140: a tie was broken the other way. #3247: the load was counted twice."""
    # One step, for in the next the unused experts' scores are equal only up to the GEMM's rounding.
    source, layout = mixture(model, router="zeros"), Layout(dp=2, ep=2, recompute=recompute)
    with patch.object(cases, "train_on_rank", _choosing_only_once):
        observed = exact(pool, source, layout, SEQUENCE, STEPS[:1])
    assert [layer[:3] for layer in observed.routing[0][0]] == [[64, 64, 0]] * len(observed.routing[0][0])


def _bias_after_a_large_load(device, case):
    routers = case.build(device)[1].routing
    routers.begin_step(1.0)
    routers._load += 2**24 + torch.tensor([1, 0, -1, 0, 0])
    routers.finish_step(torch.tensor(False))
    return routers.bias[0].sign().tolist()


def test_14_the_bias_follows_whole_numbers_and_is_bitwise_equal_across_layouts(pool, mixture):
    """NVIDIA/Megatron-LM#7081: counts that were summed in bf16 flipped the sign of the update."""
    case = Case(mixture("mixtral"), Layout(dp=2, ep=2), STEPS, precision="bf16", moe=BIAS)
    assert pool.run(2, _bias_after_a_large_load, case) == [[-1, 0, 1, 0, 0]] * 2
    layouts = Layout(micro_batch=4), Layout(tp=2, pp=2, ep=2)
    whole, split = (observe(pool, replace(case, layout=each, precision="fp32")).routing for each in layouts)
    assert whole == split
    assert any(map(any, whole[-1][2]))
