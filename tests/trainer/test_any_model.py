"""Whole runs of wrapped models: import, checkpoints, a resume on another layout, and the export."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import meshwright
from meshwright import InputError, RunConfig
from meshwright.config.files import locate_folder
from meshwright.models.source import open_model_source
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.inspection import inspect_checkpoints
from tests.support import modules
from tests.support.attempts import Run, events, numbers
from tests.support.oracle import batches, load_model, summed_loss
from tests.support.program import MESHWRIGHT, ROOT, Program, read_lines, save_tokens
from tests.support.zoo import save_small_model


@pytest.fixture
def new_run(pool, tmp_path):
    data = f"data.train={save_tokens(tmp_path / 'ids.npy', 4000)}", "data.seq_len=24"
    return lambda name, *settings: Run(pool, tmp_path / name, *data, "train.steps=4", "optimizer.lr=3e-3", *settings)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "init"),
    [("gemma3", "pretrained"), ("olmoe", "random"), ("deepseek_v3", "pretrained"), ("gemma3", "random")],
)
def test_a_run_resumes_on_another_layout_and_exports_under_the_source_s_names(new_run, tmp_path, model_type, init):
    source = save_small_model(model_type, tmp_path / "source")
    (source / "preprocessor_config.json").write_text("{}")
    settings = f"model.source={source}", f"model.init={init}"
    whole = new_run("whole", *settings).attempt()
    moved = new_run("moved", *settings).attempt("layout.pp=2", "layout.dp=2", "layout.zero=3", stop_at=2)
    moved.attempt("layout.tp=2", "layout.cp=2")
    assert moved.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    assert f"model_type='{model_type}' is not hand-tuned" in moved.events("model")[0]
    assert all(inspection.ok for inspection in inspect_checkpoints(RunFolder(moved.path)))

    before, after = tensors_of(source), tensors_of(moved.path / "model")
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    # A routing bias may have moved there and back.
    unchanged = {name for name in before if torch.equal(before[name], after[name]) and "e_score" not in name}
    if init == "pretrained":
        assert unchanged == {name for name in before if name.startswith(("vision", "multi_modal"))}
    assert (moved.path / "model/preprocessor_config.json").exists() == (model_type != "olmoe")
    load_model(moved.path / "model")
    shutil.rmtree(source)
    meshwright.export(moved.path, tmp_path / "export")
    torch.testing.assert_close(tensors_of(tmp_path / "export"), after, rtol=0, atol=0)


def test_a_module_s_dropout_repeats_on_a_resume(new_run):
    settings = "model.factory=tests.support.modules:with_dropout", "layout.pp=2", "layout.dp=2", "checkpoint.every=2"
    whole, broken = new_run("whole", *settings).attempt(), new_run("broken", *settings).attempt(die_at=4).attempt()
    assert numbers(broken.path) == numbers(whole.path)
    assert any("masks repeat on a resume, and change with dp" in message for message in whole.events("model"))


def test_a_module_s_export_is_its_state_dict_and_needs_none_of_its_code(new_run, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    before = {name: tensor.clone() for name, tensor in modules.unlike_layers().state_dict().items()}
    save_file(before, source / "model.safetensors")
    own = new_run("own", "model.factory=tests.support.modules:unlike_layers", f"model.source={source}")
    own.attempt("layout.dp=2", "layout.zero=3", stop_at=2).attempt("layout.pp=2")
    modules.unlike_layers().load_state_dict(after := tensors_of(own.path / "model"))
    unchanged = {name.split(".")[2] for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {"frozen", "unused", "offset"}

    monkeypatch.delattr(modules, "unlike_layers")
    meshwright.export(own.path, tmp_path / "export")
    torch.testing.assert_close(tensors_of(tmp_path / "export"), after, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"holds another model than .*with_dropout"):
        own.attempt("model.factory=tests.support.modules:with_dropout", "model.init=random", "train.steps=5")
    shutil.rmtree(own.path / "carried")
    with pytest.raises(InputError, match="holds the tensors that training did not change"):
        meshwright.export(own.path, tmp_path / "incomplete")


def test_the_two_kinds_of_blocks_go_on_from_each_other_s_checkpoints(new_run, model_folder):
    source = f"model.source={model_folder('qwen3')}"
    whole, mixed = new_run("whole", source).attempt(), new_run("mixed", source).attempt(stop_at=1)
    mixed.attempt("model.implementation=transformers", stop_at=3).attempt()
    assert mixed.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    manifests = sorted(mixed.path.glob("checkpoints/*/manifest.json"))
    assert ["module" in json.loads(path.read_text()) for path in manifests] == [False, True, False]
    assert [message.split(".")[0] for message in mixed.events("model")] == [
        f"The model runs on {way}" for way in ("hand-tuned blocks", "transformers' own layers", "hand-tuned blocks")
    ]


def test_a_repository_s_code_is_never_run(tmp_path):
    folder = save_small_model("gpt2", tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert "auto_map names is not run" in open_model_source(RunConfig(model={"source": folder}).model).reason
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(InputError, match=r"does not know model_type='own', and code .* is never run"):
        open_model_source(RunConfig(model={"source": folder}).model)
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_error_names_the_extra(tmp_path, monkeypatch):
    (config := tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"'gpt2' is not hand-tuned, so it needs .*meshwright\[transformers\]"):
        open_model_source(RunConfig(model={"source": config}).model)


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_example_is_compiled_verified_and_trained_from_its_own_folder(tmp_path):
    shutil.copy(ROOT / "examples/own_model.py", tmp_path)
    words = [
        "model.factory=own_model:build",
        f"data.train={ROOT / 'README.md'}",
        "data.seq_len=32",
        "layout.micro_batch=2",
    ]
    words += [
        "layout.tp=2",
        "layout.cp=2",
        "layout.recompute=selective",
        "layout.schedule=zero-bubble",
        "train.compile=true",
    ]
    for command in (["verify"], ["train", "train.steps=8"]):
        with Program(*MESHWRIGHT, *command, *words, cwd=tmp_path) as program:
            program.finish(timeout_s=400)
    folder = tmp_path / "runs/own_model-build"
    assert events(folder, "kernel_rejected") == []
    assert "wrapped layers" in events(folder, "kernels")[0]
    first, *_, last = read_lines(folder / "metrics.jsonl")
    assert last["loss"] < first["loss"] - 0.5
    assert 0 < last["mfu"] < 1


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_real_weights_start_at_transformers_loss_learn_resume_and_export(pool, tmp_path, name):
    try:
        hub = locate_folder(name, ["config.json", "tokenizer*.json", "model.safetensors"])
    except InputError as error:
        pytest.skip(str(error))
    (source := tmp_path / "source").mkdir()
    for path in hub.glob("[tm]*.[js]*"):
        (source / path.name).symlink_to(path)
    config = json.loads((hub / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {key: 0.0 for key in config if key.endswith("pdrop")}))
    settings = (
        f"model.source={source} data.train={ROOT / 'README.md'} data.seq_len=32 train.global_batch=2 train.steps=4"
    )
    trained = Run(
        pool, tmp_path / "run", *settings.split(), "train.compile=false", "optimizer.lr=2e-5", "checkpoint.keep=1"
    )
    trained.attempt("layout.pp=2", stop_at=2).attempt("layout.dp=2", "layout.zero=3")

    steps = [parts[0] for parts in batches(ROOT / "README.md", str(source), 32, 2, 4)]
    with torch.no_grad():
        before, after = (
            [float(summed_loss(model, *step)) / 64 for step in steps]
            for model in map(load_model, (source, trained.path / "model"))
        )
    print(name, trained.column("loss"), before, after)
    assert trained.column("loss")[0] == pytest.approx(before[0], rel=1e-4)
    assert sum(after) < sum(before) - 0.2
    assert tensors_of(trained.path / "model").keys() == tensors_of(source).keys()
    shutil.rmtree(trained.path)
