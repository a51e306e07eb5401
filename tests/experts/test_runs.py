"""Whole runs of mixtures of experts: checkpoints across layouts, exports, the routing bias, and what a run says."""

import json
import shutil
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import meshwright
from meshwright import InputError, RunConfig
from meshwright.config.files import locate_folder
from meshwright.runlog.folder import RunFolder
from meshwright.runlog.report.page import run_page
from meshwright.runlog.report.records import read_run
from meshwright.trainer.inspection import inspect_checkpoints
from tests.support.attempts import Run, local_job, numbers
from tests.support.oracle import MIXTURES, batches, load_model, summed_loss
from tests.support.program import MESHWRIGHT, Program, read_lines, run, save_tokens
from tests.support.tiers import first_tier
from tests.support.zoo import save_small_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REAL_TEXT = Path(sysconfig.get_path("stdlib"), "pydoc_data/topics.py")


@pytest.fixture
def new_run(pool, tmp_path):
    data = f"data.train={save_tokens(tmp_path / 'ids.npy', 9000)}", "data.seq_len=24"
    usual = "train.steps=4", "optimizer.lr=3e-3", "optimizer.eps=1e-3"
    return lambda name, *settings: Run(pool, tmp_path / name, *data, *usual, *settings)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def layout(words):
    return [f"layout.{word}" for word in words.split()]


@pytest.mark.parametrize(
    ("model", "balance"),
    first_tier(
        [("mixtral", "bias"), *((name, "sequence") for name in MIXTURES), ("deepseek_v3", "bias"), ("gpt_oss", "bias")],
        every=7,
    ),
)
def test_a_run_moves_between_layouts_and_exports_the_family_s_own_tensors(new_run, mixture, tmp_path, model, balance):
    source = shutil.copytree(mixture(model), tmp_path / "source")
    settings = f"model.source={source}", f"moe.balance={balance}", "moe.balance_weight=0.02"
    whole = new_run("whole", *settings).attempt()
    moved = new_run("moved", *settings).attempt(*layout("dp=4 ep=2 zero=3"), stop_at=1)
    moved.attempt(*layout("cp=3 ep=3"), stop_at=2).attempt(*layout("pp=2 dp=2 ep=1 zero=1"), stop_at=3).attempt()
    assert moved.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    assert moved.column("expert_load") == whole.column("expert_load")
    assert all(inspection.ok for inspection in inspect_checkpoints(RunFolder(moved.path)))

    before, after = tensors_of(source), tensors_of(moved.path / "model")
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    torch.testing.assert_close(after, tensors_of(whole.path / "model"), rtol=1e-4, atol=1e-5)
    # Four small steps change each expert's tensor, and leave it nearer to its own start than to any other's.
    assert all(0 < (after[name] - x).norm() < x.norm() / 2 for name, x in before.items() if "experts" in name)
    load_model(moved.path / "model")
    shutil.rmtree(source)
    meshwright.export(moved.path, tmp_path / "export")
    torch.testing.assert_close(tensors_of(tmp_path / "export"), after, rtol=0, atol=0)


@pytest.mark.slow
def test_a_killed_run_goes_on_bit_for_bit_and_the_two_kinds_of_block_share_checkpoints(new_run, mixture):
    settings = f"model.source={mixture('mixtral')}", "moe.balance=bias", "moe.balance_weight=0.02", "checkpoint.every=2"
    settings += (*layout("dp=2 ep=2"),)
    whole, broken = new_run("whole", *settings).attempt(), new_run("broken", *settings).attempt(die_at=4).attempt()
    assert numbers(broken.path) == numbers(whole.path)
    mixed = new_run("mixed", *settings).attempt(stop_at=2).attempt("model.implementation=transformers")
    assert mixed.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    assert len({(each.path / "model/routing_bias.json").read_text() for each in (whole, broken, mixed)}) == 1


@pytest.mark.slow
def test_15_a_bf16_run_keeps_the_routing_bias_in_fp32(new_run, mixture, tmp_path):
    """NVIDIA/Megatron-LM#1482 and NVIDIA-NeMo/Automodel#2553: it was cast with the model, or on saving."""
    source = mixture("deepseek_v3")
    trained = new_run("run", f"model.source={source}", "train.precision=bf16", "train.steps=1", "layout.ep=2").attempt()
    meshwright.export(trained.path, tmp_path / "export", precision="bf16")
    for layer, counts in trained.column("expert_tokens")[0].items():
        name, load = f"model.layers.{layer}.mlp.gate.e_score_correction_bias", torch.tensor(counts)
        expected = tensors_of(source)[name] + 1e-3 * (load.sum() - len(load) * load).sign()
        assert len(expected.unique()) > 2 * len(expected.bfloat16().unique())
        for folder in (trained.path / "model", tmp_path / "export"):
            torch.testing.assert_close(tensors_of(folder)[name], expected, rtol=0, atol=0)
            assert tensors_of(folder)["model.norm.weight"].dtype == torch.bfloat16
    assert not (tmp_path / "export/routing_bias.json").exists()


@pytest.mark.slow
def test_a_bias_that_the_family_has_no_place_for_is_warned_of_kept_and_read_again(new_run, mixture):
    biased = "moe.balance=bias", "moe.balance_weight=0.1", "optimizer.lr=0"
    trained = new_run("first", f"model.source={mixture('qwen3-moe')}", *biased, "train.steps=1").attempt()
    assert "transformers will route the trained model otherwise" in trained.events("balance")[1]
    again = new_run("again", f"model.source={trained.path / 'model'}", *biased, "train.steps=1").attempt()
    assert any("routing_bias.json" in message for message in again.events("init"))
    assert again.column("loss")[0] != trained.column("loss")[0]
    first, second = (json.loads((each.path / "model/routing_bias.json").read_text()) for each in (trained, again))
    for layer, counts in again.column("expert_tokens")[0].items():
        name, moves = f"model.layers.{layer}.routing_bias", np.sign(np.mean(counts) - counts)
        assert second["biases"][name] == pytest.approx(first["biases"][name] + 0.1 * moves, abs=1e-7)

    (trained.path / "model/routing_bias.json").write_text(
        '{"version": 1, "biases": {"model.layers.0.routing_bias": [0]}}'
    )
    with pytest.raises(InputError, match=r"routing_bias.json is not a file of version 1 with 9 numbers for each"):
        new_run("third", f"model.source={trained.path / 'model'}").attempt()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mixtral", "granite-moe"])
def test_a_state_dict_with_stacked_experts_is_read_too(new_run, mixture, tmp_path, model):
    stacked = shutil.copytree(mixture(model), tmp_path / "stacked")
    save_file({name: x.clone() for name, x in load_model(stacked).state_dict().items()}, stacked / "model.safetensors")
    runs = [
        new_run(str(n), f"model.source={each}", "layout.ep=2").attempt()
        for n, each in enumerate((stacked, mixture(model)))
    ]
    assert numbers(runs[0].path) == numbers(runs[1].path)


@pytest.mark.slow
def test_experts_that_are_wider_than_a_tile_and_a_band(new_run, mixture, tmp_path):
    source = mixture("qwen3-moe", num_hidden_layers=1, num_experts=3, moe_intermediate_size=90_001)
    still = "train.global_batch=3", "optimizer.lr=0", "train.compile=false"
    moved = new_run("run", f"model.source={source}", "train.steps=2", *still)
    moved.attempt(*layout("dp=3 ep=1 zero=1"), stop_at=1).attempt(*layout("cp=2 ep=2"))
    meshwright.export(moved.path, tmp_path / "export")
    for folder in (moved.path / "model", tmp_path / "export"):
        torch.testing.assert_close(tensors_of(folder), tensors_of(source), rtol=0, atol=0)


@pytest.mark.parametrize("model", first_tier(["mixtral", "granite-moe", "deepseek_v3"], every=3))
def test_a_callback_gets_the_state_dict(new_run, mixture, model):
    callback = "run.callbacks=tests.support.callbacks:SaveWeights"
    trained = new_run("run", f"model.source={mixture(model)}", callback, "train.steps=1", "layout.ep=2").attempt()
    gathered = torch.load(trained.path / "gathered.pt", weights_only=True)
    torch.testing.assert_close(gathered, dict(load_model(trained.path / "model").state_dict()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_branch_with_another_form_gets_that_form_s_weight(new_run, tmp_path):
    first = new_run("first", "model.source=tiny-moe", "train.steps=1").attempt()
    saved = RunConfig.load(first.path / "run.toml")
    for change, expected in (
        ("moe.balance=bias", ("bias", 1e-3)),
        ("moe.balance=none", ("none", 0)),
        ("model.config.router_aux_loss_coef=0.05", ("sequence", 0.05)),
    ):
        job = local_job(RunConfig.load(first.path / "run.toml", change))
        assert (saved.moe.balance, job.source.spec.balance(job.config.moe)) == ("sequence", expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ("model.config.router_aux_loss_coef=0.9", "router_aux_loss_coef=0.9 lets the balancing loss rival"),
        ("model.config.router_aux_loss_coef=0.05 moe.balance_weight=0.01", "=0.05 only goes into the export"),
    ],
)
def test_a_coefficient_that_is_huge_or_overruled_is_warned_of(new_run, settings, warning):
    trained = new_run("run", "model.source=tiny-moe", "train.steps=1", *settings.split()).attempt()
    assert [warning in message for message in trained.events("balance")] == [False, True]


@pytest.mark.slow
def test_experts_of_another_form_are_warned_of(new_run, tmp_path):
    trained = new_run("run", f"model.source={save_small_model('jetmoe', tmp_path / 'jet')}", "train.steps=1").attempt()
    assert any("nothing balances them" in message for message in trained.events("model"))


@pytest.mark.slow
def test_a_stored_bias_that_is_not_finite_is_refused(new_run, mixture, tmp_path):
    tensors = tensors_of(source := shutil.copytree(mixture("deepseek_v3"), tmp_path / "source"))
    tensors["model.layers.2.mlp.gate.e_score_correction_bias"][3] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(InputError, match="the routing bias of layer 2 is not finite"):
        new_run("run", f"model.source={source}").attempt()


def test_a_collapse_is_named_and_the_report_shows_each_layer_s_load(new_run, mixture, tmp_path):
    source = mixture("qwen3-moe", router="zeros", moe_intermediate_size=200)
    validation = f"data.validation={tmp_path / 'ids.npy'}", "train.validation_samples=3"
    stuck = new_run("run", f"model.source={source}", "optimizer.lr=0", *validation).attempt(*layout("dp=2 ep=2"))
    assert "collapsed in layers 0, 1, 2: 3 of 9 experts got up to 100%" in stuck.events("expert_collapse")[0]
    assert "18 of 27 experts were dead" in stuck.events("dead_experts")[0]
    assert "made rank 0 the straggler, with 2.00 times the mean" in stuck.events("expert_straggler")[0]
    first, *_, last = read_lines(stuck.path / "metrics.jsonl")
    assert last["expert_load"] == dict.fromkeys("012", 3.0)
    assert first["expert_tokens"] == last["expert_tokens"] == dict.fromkeys("012", [8 * 24] * 3 + [0] * 6)
    assert (last["balance_loss"], last["val_loss"]) == pytest.approx((3, last["loss"]), rel=0.05)
    assert tomllib.loads((stuck.path / "run.toml").read_text())["moe"] == {"balance": "sequence"}
    page = run_page(read_run(stuck.path))
    assert page.count("<td>3.00</td>") == 9
    assert page.count("M2 3v-3") == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.source=tiny layout.ep=2", "layout.ep=2 splits experts, and this model has none"),
        ("model.source=tiny moe.balance=bias", "balance experts, and this model has none"),
        ("layout.dp=2 layout.ep=4", r"must divide those of a pipeline stage: tp x cp x dp is 2. Use ep=2, or 4 ranks"),
        ("layout.pp=2 layout.dp=1 layout.ep=2", "tp x cp x dp is 1"),
        ("layout.ep=16 train.global_batch=16", "exceeds the model's 8 experts"),
        ("layout.order=ep,tp,cp,pp,dp", "ep is not named"),
        ("train.precision=fp8", "fp8 is not implemented for the grouped GEMMs of experts"),
        ("train.cuda_graphs=true", "those of experts depend on the routing"),
        ("moe.balance=none moe.balance_weight=0.1", "has no effect with moe.balance=none"),
        ("model.config.router_aux_loss_coef=0 moe.balance_weight=0.1", "which is this model's default"),
        ("model.config.num_experts_per_tok=9", "num_experts_per_tok=9 exceeds num_local_experts=8"),
        ("model.config.num_experts=4", "both count the experts"),
        ("model.config.router_aux_loss_coef=-1", "router_aux_loss_coef is -1"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, settings, message):
    usual = (
        "model.source=tiny-moe",
        f"data.train={save_tokens(tmp_path / 'ids.npy', 9000)}",
        f"run.dir={tmp_path / 'run'}",
    )
    with pytest.raises(InputError, match=message):
        local_job(RunConfig.load(None, *usual, *settings.split()))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model", ["qwen2-moe", "gpt_oss"])
def test_compiled_kernels_pass_the_self_check_and_give_the_same_run(mixture, tmp_path, model):
    words = [
        f"model.source={mixture(model)}",
        f"data.train={save_tokens(tmp_path / 'ids.npy', 9000)}",
        "data.seq_len=24",
    ]
    words += ["train.steps=3", "optimizer.eps=1e-3", *layout("ep=2 recompute=selective")]
    lines = {}
    for compiles in ("true", "false"):
        with Program(
            *MESHWRIGHT, "train", *words, f"train.compile={compiles}", f"run.dir={tmp_path / compiles}"
        ) as job:
            assert "The kernel" not in job.finish(timeout_s=800).stderr
        lines[compiles] = [
            (line["loss"], line["grad_norm"]) for line in read_lines(tmp_path / compiles / "metrics.jsonl")
        ]
    (kernels,) = (event for event in read_lines(tmp_path / "true/events.jsonl") if event["kind"] == "kernels")
    assert ("weighted_swiglu_backward" if model in MIXTURES else "wrapped layers") in kernels["in_use"]["compiled"]
    np.testing.assert_allclose(lines["true"], lines["false"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_real_text_either_form_ends_with_a_more_even_load_than_none(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "timeout_s", 400)
    usual = "model.source=tiny-moe", f"data.train={REAL_TEXT}", "data.seq_len=128", "train.compile=false"
    usual += "train.steps=150", "optimizer.lr=3e-3"
    busiest = {}
    for form, weight in (("none", 0), ("sequence", 0.02), ("bias", 0.01)):
        trained = Run(pool, tmp_path / form, *usual, f"moe.balance={form}", f"moe.balance_weight={weight}")
        trained.attempt("layout.ep=2")
        busiest[form] = np.mean([list(load.values()) for load in trained.column("expert_load")[-20:]])
        last = np.array(list(read_lines(trained.path / "metrics.jsonl")[-1]["expert_tokens"].values()))
        spread, loss = (last.std(1) / last.mean(1)).mean(), np.mean(trained.column("loss")[-20:])
        print(f"{form}: the busiest expert has {busiest[form]:.2f} of the mean, spread {spread:.2f}, loss {loss:.3f}")
    assert max(busiest["sequence"], busiest["bias"]) < 0.8 * busiest["none"]


@pytest.fixture(scope="module")
def granite():
    try:
        return locate_folder(GRANITE, ["*.json", "*.txt", "*.safetensors"])
    except InputError as error:
        pytest.skip(str(error))


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_granite_gives_transformers_loss_at_ep_2(granite, tmp_path):
    """Its first four layers, since AdamW's state for all 24 takes 21 GB."""
    cut = tmp_path / "cut"
    transformers.AutoModelForCausalLM.from_pretrained(granite, num_hidden_layers=4).save_pretrained(cut)
    words = [f"model.source={cut}", f"data.tokenizer={granite}", f"data.train={REAL_TEXT}", "data.seq_len=128"]
    words += ["train.global_batch=2", "train.steps=2", "train.compile=false", "checkpoint.every=never"]
    run(*MESHWRIGHT, "train", *words, "layout.ep=2", f"run.dir={tmp_path / 'run'}")
    ((tokens, labels),) = batches(REAL_TEXT, str(granite), 128, 2, 1)[0]
    (loss := summed_loss(model := load_model(cut), tokens, labels) / 256).backward()
    norm = torch.stack([each.grad.double().norm() for each in model.parameters()]).norm()
    first = read_lines(tmp_path / "run/metrics.jsonl")[0]
    print(first["loss"], loss.item(), first["grad_norm"], norm.item())
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert summed_loss(load_model(tmp_path / "run/model"), tokens, labels) / 256 < loss
