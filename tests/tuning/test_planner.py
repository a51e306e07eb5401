"""The plan of a run with adapters or frozen weights, against real ranks and traced ones."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import meshwright
from meshwright import RunConfig
from meshwright.models.source import open_model_source
from meshwright.models.tuning import tuned
from meshwright.planner.flops import flops_per_token, step_flops
from meshwright.planner.memory import peak_memory
from meshwright.planner.traffic import step_traffic
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Workload
from tests.planner.test_memory import SMALL, _measure_on_rank
from tests.planner.test_traffic import MODELS, count_on_rank
from tests.support.memory_errors import preset
from tests.support.oracle import load_model
from tests.support.tiers import first_tier
from tests.support.trace import traced_peak

TWO_CARDS = """version = 1
[device]
name = "RTX 4090"
memory = "24 GB"
peak = "165 TFLOP/s"
[[tiers]]
name = "pcie"
size = 2
bandwidth = "20 GB/s"
latency = "10 us"
"""


def with_settings(model, settings):
    return tuned(model, RunConfig.load(None, *settings.split()))


def test_llama_3_8b_fits_two_24_gb_cards_with_lora_and_the_plan_says_so(tmp_path):
    (cluster := tmp_path / "two.toml").write_text(TWO_CARDS)
    full = meshwright.plan(config := RunConfig(model={"source": "llama3-8b"}), cluster)
    assert not full.layouts[0].fits
    assert "with lora.rank=16" in full.layouts[0].warnings[0]
    plan = meshwright.plan(config.replace(lora={"rank": 16}), cluster)
    assert plan.layouts[0].fits
    # As peft prints it for this model.
    assert (plan.parameters, plan.trained_parameters) == (8_030_261_248, 41_943_040)
    assert plan.layouts[0].checkpoint_bytes == 12 * 41_943_040


TRACED = [
    ("lora.rank=16", 2048, Layout(pp=2)),
    ("lora.rank=16", 2048, Layout(dp=2, zero=3, recompute="full")),
    ("lora.rank=16", 2048, Layout(tp=2, recompute="selective")),
    ("lora.rank=128", 8192, Layout(dp=8, zero=3, recompute="selective")),
    ("lora.rank=16 lora.also_train=embed_tokens,lm_head", 4096, Layout(dp=8, zero=2, recompute="full")),
    ("lora.rank=64 lora.targets=q_proj,v_proj", 8192, Layout(cp=2, pp=4, schedule="zero-bubble")),
    ("model.freeze=mlp,embed_tokens", 4096, Layout(tp=2, dp=4, zero=3)),
]


@pytest.mark.parametrize(("settings", "seq_len", "layout"), first_tier(TRACED, every=7), ids=str)
def test_the_peak_of_llama_3_8b_is_within_5_percent_of_a_traced_rank(settings, seq_len, layout):
    workload = Workload(with_settings(preset("llama3-8b"), settings), seq_len, layout.dp * min(2, layout.pp))
    predicted = peak_memory(workload, layout, "cuda")
    traced = traced_peak(workload, layout, "cuda", pp_index=predicted.pp_index)
    print(f"{predicted.total_bytes / traced - 1:+.1%}")
    assert predicted.total_bytes == pytest.approx(traced, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2), Layout(pp=2, cp=2), Layout(dp=2, zero=3)], ids=str)
def test_the_peak_is_within_5_percent_of_real_ranks(pool, layout, precision):
    workload = Workload(with_settings(SMALL, "lora.rank=8"), 256, 2 * layout.dp, precision)
    predicted, ranks = (
        peak_memory(workload, layout, "cpu"),
        pool.run(layout.devices, _measure_on_rank, workload, layout),
    )
    resident, _ = ranks[predicted.pp_index * layout.stride("pp")]
    # Beside these, each bucket keeps one number for tracing a NaN.
    assert 0 <= resident - predicted.weights_bytes - predicted.gradients_bytes - predicted.optimizer_bytes <= 64
    print(f"{predicted.total_bytes / max(peak for _, peak in ranks) - 1:+.1%}")
    assert predicted.total_bytes == pytest.approx(max(peak for _, peak in ranks), rel=0.05)


COUNTED = [
    ("plain", "model.freeze=mlp,lm_head,layers.0,k_proj", Layout(dp=2, zero=3)),
    ("tied", "model.freeze=embed_tokens,layers.4", Layout(pp=2, dp=2, zero=2)),
    ("qk-norm", "lora.rank=2 lora.targets=o_proj,down_proj", Layout(tp=2, dp=2, zero=3, schedule="zero-bubble")),
    ("biases", "lora.rank=2 lora.targets=o_proj,down_proj", Layout(tp=2, cp=2, dp=2, zero=1, zero_group=2)),
]


@pytest.mark.parametrize(("model", "settings", "layout"), first_tier(COUNTED, every=4), ids=str)
def test_a_frozen_weight_costs_no_wgrad_and_no_gradient_traffic(pool, model, settings, layout):
    workload = Workload(with_settings(MODELS[model], settings), 12, 2 * layout.dp, "fp32")
    traffic, flops = zip(*pool.run(layout.devices, count_on_rank, workload, layout), strict=True)
    assert [step_traffic(workload, layout, rank) for rank in range(layout.devices)] == list(traffic)
    assert step_flops(workload, layout) == sum(flops) < step_flops(Workload(MODELS[model], 12, 2 * layout.dp), layout)


@pytest.mark.slow
def test_mfu_counts_the_flops_that_peft_spends(model_folder):
    import peft

    folder, tokens = model_folder("llama"), torch.ones(2, 19, dtype=torch.long)
    model = peft.get_peft_model(load_model(folder), peft.LoraConfig(r=3, target_modules="all-linear"))
    model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        model(tokens).logits.sum().backward()
    rotary = sum(sum(ops.values()) for module, ops in counter.get_flop_counts().items() if "rotary_emb" in module)
    ours = with_settings(open_model_source(RunConfig(model={"source": folder}).model).spec, "lora.rank=3")
    assert flops_per_token(ours, 19) * tokens.numel() == counter.get_total_flops() - rotary


@pytest.mark.slow
def test_the_plan_has_muon_s_traffic_state_and_time(pool):
    layout, model = Layout(tp=2, dp=2), with_settings(MODELS["plain"], "optimizer.name=muon")
    traffic, _ = zip(*pool.run(4, count_on_rank, workload := Workload(model, 12, 4, "fp32"), layout), strict=True)
    assert [step_traffic(workload, layout, rank) for rank in range(4)] == list(traffic)
    config = RunConfig(model={"source": "llama3-8b"}, layout={"tp": 1, "cp": 1, "pp": 1, "dp": 8, "zero": 3})
    adamw, muon = (
        meshwright.plan(config.replace(optimizer={"name": name}), "dgx-h100").layouts[0] for name in ("adamw", "muon")
    )
    hidden = 32 * (2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14_336 * 4096)
    assert adamw.memory_bytes["optimizer"] - muon.memory_bytes["optimizer"] == 4 * hidden // 8
    assert muon.time_s["optimizer"] > 2 * adamw.time_s["optimizer"]
    assert muon.axes["dp"].bytes > adamw.axes["dp"].bytes
