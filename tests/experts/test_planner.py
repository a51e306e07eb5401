"""The plan for a mixture of experts against real ranks, against transformers' counts, and against published runs."""

import gc
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers

import meshwright
from benchmarks import published_runs
from meshwright import RunConfig
from meshwright.cluster.presets import CLUSTERS
from meshwright.config.settings import ModelSettings
from meshwright.models.moe.spec import Sparse
from meshwright.models.presets import PRESETS
from meshwright.models.source import open_for_pricing, open_model_source
from meshwright.parallel.routing import Routing
from meshwright.planner.flops import step_flops
from meshwright.planner.links import tier_of_axis
from meshwright.planner.memory import peak_memory
from meshwright.planner.request import make_request
from meshwright.planner.search import price, search
from meshwright.planner.timing import step_time
from meshwright.planner.traffic import step_traffic
from meshwright.spec.layout import Layout
from meshwright.spec.workload import Traits, Workload, busiest_load
from tests.planner.test_search import every_layout
from tests.planner.test_traffic import count_on_rank
from tests.support.memory import LiveTensors
from tests.support.program import MESHWRIGHT, run
from tests.support.tiers import first_tier
from tests.support.trace import build_trainer, run_step

H100 = CLUSTERS["dgx-h100"]
NO_SP = {"sequence_parallel": False}


@pytest.mark.parametrize(
    ("model", "balance", "layout"),
    first_tier(
        [
            ("qwen3-moe", "sequence", Layout(tp=2, dp=2, ep=2, zero=3, recompute="full")),
            ("mixtral", "none", Layout(dp=3, ep=3)),
            ("mixtral", "sequence", Layout(tp=5, ep=5, tp_chunks=2, recompute="selective")),
            ("mixtral", "bias", Layout(tp=2, zero=2)),
            ("qwen2-moe", "sequence", Layout(tp=2, cp=2, ep=4, schedule="zero-bubble", recompute="full")),
            ("qwen2-moe", "none", Layout(tp=3, pp=2, ep=3, zero=0, recompute="full", **NO_SP)),
            ("granite-moe", "sequence", Layout(dp=8, ep=2, zero=3, zero_group=4)),
            ("granite-moe", "none", Layout(pp=2, dp=4, ep=2, zero=0, order=("pp", "tp", "cp", "dp"))),
            ("deepseek_v3", "bias", Layout(tp=2, dp=2, ep=2, zero=3, recompute="full", **NO_SP)),
            ("olmoe", "sequence", Layout(tp=2, cp=2, ep=4, recompute="selective", **NO_SP)),
            ("gpt_oss", "sequence", Layout(pp=2, dp=2, ep=2, zero=2, schedule="zero-bubble")),
        ],
        every=11,
    ),
    ids=str,
)
def test_the_ledger_has_the_planner_s_bytes(pool, mixture, model, balance, layout):
    # torch's counter knows nothing of a window.
    config = {"sliding_window": None} if model == "mixtral" else {}
    spec = open_model_source(ModelSettings(source=str(mixture(model)), config=config)).spec
    workload = Workload(spec, 12, 2 * layout.dp, "bf16" if layout.devices > 3 else "fp32", balance=balance)
    traffic, flops = zip(*pool.run(layout.devices, count_on_rank, workload, layout), strict=True)
    assert [step_traffic(workload, layout, rank) for rank in range(layout.devices)] == list(traffic)
    if isinstance(spec, Sparse):
        # A shared expert's gate, with its one output, is not priced.
        assert step_flops(workload, layout) == pytest.approx(sum(flops), rel=0.01 if spec.shared_width else 0)


def _in_turn(routing, block, batch, values, scores):
    total, top_k = routing.experts[:2]
    return torch.arange(len(values) * top_k).view(-1, top_k) % total


def _peak_on_rank(device, workload, layout):
    gc.collect()
    with LiveTensors() as live, patch.object(Routing, "choose", _in_turn):
        mesh, trainer = build_trainer(workload, layout, device)
        return live.least_peak(lambda: run_step(workload, mesh, trainer), repeats=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared_width", "layout"),
    [
        (0, Layout()),
        (0, Layout(dp=2, ep=2)),
        (256, Layout(tp=2, ep=2, recompute="selective")),
        (0, Layout(dp=4, ep=2, zero=3, recompute="full")),
        (256, Layout(pp=2, dp=2, ep=2, schedule="zero-bubble")),
    ],
    ids=str,
)
def test_under_an_even_load_the_peak_is_within_5_percent_of_real_ranks(pool, shared_width, layout):
    sizes = {"layers": 4, "hidden": 128, "heads": 4, "kv_heads": 2, "head_dim": 32, "mlp_width": 8, "vocab": 301}
    model = Sparse(**sizes, expert_count=8, top_k=4, expert_width=96, shared_width=shared_width)
    workload = Workload(model, 1024, 2 * layout.dp, "fp32", traits=Traits(even_routing=True))
    peaks = pool.run(layout.devices, _peak_on_rank, workload, layout)
    assert peak_memory(workload, layout, "cpu").total_bytes == pytest.approx(max(peaks), rel=0.05)


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("mixtral-8x7b", 46.7),
        ("mixtral-8x22b", 140.6),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", 235.1),
        ("deepseek-v3", 671.0),
    ],
)
def test_a_preset_has_the_published_size_and_transformers_shapes(preset, billions):
    model = open_for_pricing(ModelSettings(source=preset))
    assert round(model.parameter_count / 1e9, 1) == billions
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**PRESETS[preset] | {"num_hidden_layers": 4})
        theirs = {name: p.shape for name, p in transformers.AutoModelForCausalLM.from_config(config).named_parameters()}
    assert model.first_layers(4).shapes == theirs


@pytest.mark.slow
def test_deepseek_is_priced_from_its_sizes_as_its_own_layers_are():
    sizes = {"hidden_size": 448, "num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 1152}
    sizes |= {"q_lora_rank": 96, "kv_lora_rank": 32, "moe_intermediate_size": 128, "n_routed_experts": 32}
    settings = ModelSettings(source="deepseek-v3", config=sizes | {"num_hidden_layers": 5, "vocab_size": 999})
    sketch, found = open_for_pricing(settings), open_model_source(settings).spec
    assert (type(sketch).__name__, sketch.shapes, sketch.experts) == ("DeepseekSketch", found.shapes, found.experts)
    for layout in (Layout(dp=8, ep=8), Layout(tp=2, cp=2, pp=2, ep=4, recompute="selective", **NO_SP)):
        ours, theirs = (Workload(model, 4096, 16) for model in (sketch, found))
        assert (step_traffic(ours, layout, 0), step_flops(ours, layout)) == (
            step_traffic(theirs, layout, 0),
            step_flops(theirs, layout),
        )
        figures = [
            (step_time(w, layout, H100).step_time_s, peak_memory(w, layout, "cuda").total_bytes) for w in (ours, theirs)
        ]
        assert figures[0] == pytest.approx(figures[1], rel=0.03)


@pytest.mark.slow
def test_plan_needs_neither_torch_nor_transformers_for_deepseek(tmp_path):
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    words = ["model.source=deepseek-v3", "data.seq_len=4096", "train.global_batch=4096", "layout.pp=16"]
    words += ["--cluster", "dgx-h100", "--devices", "1024"]
    assert "expert traffic" in run(*MESHWRIGHT, "plan", *words, env={"PYTHONPATH": str(tmp_path)}, cold=True).stdout


def plan(**layout):
    sizes = {"data": {"seq_len": 4096}, "train": {"global_batch": 512}}
    config = RunConfig(model={"source": "qwen3-235b-a22b"}, layout={"tp": 1, "cp": 1, "pp": 8} | layout, **sizes)
    return meshwright.plan(config, "dgx-h100", devices=256)


def test_the_expert_groups_are_put_inside_a_node_and_a_bad_place_is_warned_of():
    chosen = plan(micro_batch=1)
    best = chosen.layouts[0]
    assert (best.ep, best.order, best.axes["ep"].slowest_link, best.warnings) == (8, "tp,cp,dp,pp", "nvlink", [])
    assert best.axes["ep"].bytes_per_flop > 5 * max(best.axes[axis].bytes_per_flop for axis in ("dp", "pp"))
    assert "The busiest rank of an expert group is taken to get 1.10 times" in chosen.notes[-1]

    (striped,) = plan(**best.settings() | {"order": "tp,cp,pp,dp"}).layouts[0].warnings
    assert "The expert (ep) group of ranks 0, 8, ..., 56 crosses the network link" in striped
    assert striped.endswith("layout.order=tp,cp,dp,pp.")
    (wide,) = plan(**best.settings() | {"ep": 32}).layouts[0].warnings
    assert "The expert (ep) group of ranks 0, 1, ..., 31 crosses the network link" in wide
    assert wide.endswith("layout.ep=8.")


@pytest.mark.parametrize("order", [("tp", "cp", "pp", "dp"), ("dp", "pp", "tp", "cp"), ("pp", "cp", "dp", "tp")])
def test_the_link_of_an_expert_group_is_that_of_its_real_ranks(order):
    for ep in (2, 4, 8, 16):
        layout = Layout(tp=2, cp=2, pp=2, dp=4, ep=ep, order=order)
        groups = layout.expert_groups()
        assert all([layout.ep_index(rank) for rank in group] == list(range(ep)) for group in groups)
        assert all(len({layout.coordinate(rank, "pp") for rank in group}) == 1 for group in groups)
        crosses = any(group[0] // 8 != group[-1] // 8 for group in groups)
        assert tier_of_axis(H100, layout, "ep", True).name == ("network" if crosses else "nvlink")


@pytest.mark.slow
def test_the_search_is_as_good_as_trying_everything():
    config = RunConfig(model={"source": "qwen3-30b-a3b"}, data={"seq_len": 4096}, train={"global_batch": 4})
    request = make_request(config, open_for_pricing(config.model), "bf16", H100, 16)
    layouts = (replace(each, ep=ep) for each in every_layout(request, (1, 2)) for ep in (1, 2, 4, 8, 16))
    best_s = min(p.step_time_s for p in (price(request, e) for e in layouts if e.stage_ranks % e.ep == 0) if p.fits)
    assert search(request, 1)[0].step_time_s <= 1.01 * best_s


def test_imbalance_is_that_of_the_real_granite_and_of_experts_that_do_not_divide():
    """Its 32 experts on 4,096 tokens of each of three texts, as the mean over them and over its layers."""
    workload = Workload(open_for_pricing(ModelSettings(source="tiny-moe")), 16, 8)
    assert [busiest_load(workload, 32, ep) for ep in (1, 2, 4, 8, 16)] == pytest.approx(
        [1, 1.09, 1.28, 1.6, 2.03], rel=0.04
    )
    assert busiest_load(replace(workload, traits=Traits(even_routing=True)), 8, 3) == pytest.approx(9 / 8)


# From NVIDIA/dgxc-benchmarking, v24.11.1 and v25.05.
_COLUMNS = "framework gpus layers hidden ffn heads kv_heads vocab seq_len global_batch tp cp pp dp virtual_stages ep"
_COLUMNS += " experts experts_per_token expert_ffn shared_expert_ffn dense_layers q_lora_rank kv_lora_rank step_time_s"


@pytest.mark.parametrize(
    "values",
    [
        "nemo-dev/tokendrop+etp4,512,64,6144,,48,8,128256,8192,1024,4,2,8,8,8,8,8,2,32768,0,0,,,20.83",
        "nemo,1024,61,7168,18432,128,128,129280,4096,8192,2,1,16,32,1,64,256,8,2048,2048,3,1536,512,52.04",
    ],
    ids=["grok-1", "deepseek-v3"],
)
def test_a_published_step_time_is_met_within_12_percent(values):
    row = dict(zip(_COLUMNS.split(), values.split(","), strict=True)) | {"gpu": "H100-80GB", "micro_batch": "1"}
    assert abs(published_runs.predict(row).error) < 0.12
