"""Whole runs with adapters or frozen weights: their checkpoints, resumes and exports."""

import errno
import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import meshwright
from meshwright import InputError, RunError
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.inspection import inspect_checkpoints
from tests.support import modules
from tests.support.attempts import Run, numbers
from tests.support.oracle import load_model, logits_of
from tests.support.program import MESHWRIGHT, run, save_tokens
from tests.support.tiers import first_tier
from tests.support.tuned import with_adapter
from tests.support.zoo import save_small_model

IDS = torch.arange(2, 50).view(2, 24)


@pytest.fixture
def new_run(pool, tmp_path):
    data = f"data.train={save_tokens(tmp_path / 'ids.npy', 4000)}", "data.seq_len=24"
    return lambda name, *settings: Run(pool, tmp_path / name, *data, "train.steps=4", "optimizer.lr=1e-2", *settings)


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_adapter_and_model_agree(source, adapter, model):
    with torch.no_grad():
        base, whole = logits_of(load_model(source), IDS), logits_of(load_model(model), IDS)
        adapted = with_adapter(load_model(source), adapter)(input_ids=IDS).logits
    assert distance(adapted, whole) < 1e-5 < 1e-3 < distance(base, whole)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}


EXPORTS = [
    ("llama", "layout.tp=2 lora.targets=all-linear,lm_head"),
    # The adapter's file has both ends of the tie.
    ("llama3-tied", "layout.pp=2 layout.dp=2 layout.zero=3 lora.also_train=lm_head,*norm"),
    ("phi3", "layout.tp=2 lora.also_train=0.mlp.gate_up_proj"),
    ("qwen2-moe", "layout.dp=2 layout.ep=2"),
    ("mixtral", "layout.tp=2 layout.ep=2 lora.targets=experts.down_proj lora.also_train=gate"),
    ("granite-moe", "layout.cp=2 layout.ep=2"),
    ("gpt2", "layout.dp=2 layout.zero=3"),
    ("gemma3", "layout.tp=2"),
    ("deepseek_v3", "layout.dp=2 layout.ep=2"),
    ("gpt_oss", "layout.dp=2 layout.ep=2"),
]


@pytest.mark.parametrize(("name", "settings"), first_tier(EXPORTS, every=10))
def test_the_adapter_in_peft_and_the_merged_model_give_the_same_logits(
    new_run, model_folder, mixture, tmp_path, name, settings
):
    if name in ("gpt2", "gemma3"):
        source = save_small_model(name, tmp_path / "source")
    else:
        source = (mixture if name in ("deepseek_v3", "gpt_oss") else model_folder)(name)
    done = new_run("run", f"model.source={source}", "lora.rank=3", *settings.split()).attempt()
    assert_adapter_and_model_agree(source, done.path / "adapter", done.path / "model")
    config = json.loads((done.path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == (str(source), 3, 6)
    meshwright.export(done.path, out := tmp_path / "export")
    assert files_in(out / "adapter") == files_in(done.path / "adapter")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (out, done.path / "model")))


@pytest.mark.slow
def test_a_module_of_the_user_s_own_gets_an_adapter_too(new_run, tmp_path):
    (source := tmp_path / "source").mkdir()
    base, whole = modules.unlike_layers(), modules.unlike_layers()
    save_file({name: tensor.clone() for name, tensor in base.state_dict().items()}, source / "model.safetensors")
    settings = "model.factory=tests.support.modules:unlike_layers", f"model.source={source}", "lora.rank=2"
    done = new_run("run", *settings, "layout.pp=2").attempt()
    whole.load_state_dict(load_file(done.path / "model/model.safetensors"))
    assert distance(base(IDS), whole(IDS)) > 1e-2
    assert distance(with_adapter(base, done.path / "adapter")(IDS), whole(IDS)) < 1e-5


@pytest.fixture
def source(model_folder, tmp_path):
    load_model(model_folder("llama")).bfloat16().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def test_frozen_weights_are_stored_once_and_a_resume_needs_no_source(new_run, source, tmp_path):
    settings = f"model.source={source}", "lora.rank=2", "checkpoint.every=1", "layout.dp=2", "layout.zero=3"
    whole, broken = new_run("whole", *settings).attempt(), new_run("broken", *settings).attempt(die_at=3)
    stamps = {path: path.stat().st_mtime_ns for path in (broken.path / "checkpoints/frozen").iterdir()}
    stored = [load_file(path) for path in stamps]
    expected = load_file(source / "model.safetensors")
    assert sum(tile.nbytes for tiles in stored for tile in tiles.values()) == sum(x.nbytes for x in expected.values())
    shutil.rmtree(source)
    assert numbers(broken.attempt().path) == numbers(whole.path)
    assert files_in(broken.path / "adapter") == files_in(whole.path / "adapter")
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    shards = list(broken.path.glob("checkpoints/step-*/*.safetensors"))
    assert len(shards) == 6
    assert all(".lora_" in key for path in shards for key in load_file(path))
    assert "LoRA of rank 2 adapts 35 " in "\n".join(broken.events("init"))


@pytest.mark.slow
def test_a_bf16_run_keeps_the_source_s_own_bits_of_what_is_frozen(new_run, model_folder, tmp_path):
    source = model_folder("llama")
    done = new_run("run", f"model.source={source}", "model.freeze=mlp", "train.precision=bf16", "layout.tp=2").attempt()
    meshwright.export(done.path, tmp_path / "export", precision="fp32")
    before, after = (load_file(each / "model.safetensors") for each in (source, tmp_path / "export"))
    assert {name for name in before if torch.equal(before[name], after[name])} == {n for n in before if "mlp" in n}
    assert not (done.path / "adapter").exists()


@pytest.mark.slow
def test_a_run_goes_on_on_another_layout_as_a_branch_and_from_its_checkpoints_alone(new_run, source, tmp_path):
    settings = f"model.source={source}", "lora.rank=2"
    losses, parent = new_run("whole", *settings).attempt().column("loss"), new_run("parent", *settings)
    parent.attempt("layout.tp=2", "layout.dp=2", stop_at=2)
    shutil.copytree(parent.path / "checkpoints", tmp_path / "copy/checkpoints")
    branch = new_run("branch", *settings, f"run.branch_from={parent.path}").attempt("layout.pp=2", stop_at=3)
    shutil.rmtree(parent.path)
    for each in (branch.attempt("layout.cp=2"), new_run("copy", *settings).attempt()):
        assert each.column("loss") == pytest.approx(losses[2:], rel=1e-5)
        assert all(inspection.ok for inspection in inspect_checkpoints(RunFolder(each.path)))


@pytest.mark.slow
def test_another_choice_of_what_trains_is_refused_on_a_resume(new_run, source):
    stopped = new_run("run", f"model.source={source}").attempt("lora.rank=2", stop_at=2)
    for change in ("", "lora.rank=3", "lora.rank=2 lora.alpha=1", "lora.rank=2 lora.targets=mlp", "model.freeze=mlp"):
        with pytest.raises(InputError, match=r"trains other parameters.*lora\."):
            stopped.attempt(*change.split(), "data.allow_change=true")
    assert stopped.attempt("lora.rank=2", "lora.targets=mlp,self_attn").column("step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_damage_to_the_frozen_weights_is_named(new_run, source, tmp_path):
    stopped = new_run("run", f"model.source={source}", "lora.rank=2").attempt(stop_at=2)
    (shard,) = (stopped.path / "checkpoints/frozen").iterdir()
    shard.write_bytes((content := shard.read_bytes())[:-1] + bytes([content[-1] ^ 1]))
    for use in (stopped.attempt, lambda: meshwright.export(stopped.path, tmp_path / "export")):
        with pytest.raises(InputError, match=r"frozen/rank-00000\.safetensors.*does not match its checksum"):
            use()
    assert [inspection.damaged for inspection in inspect_checkpoints(RunFolder(stopped.path))] == [True]
    shard.write_bytes(content)
    assert stopped.attempt().column("step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_run_from_a_linked_checkpoint_keeps_frozen_weights_of_its_own(new_run, source, tmp_path):
    settings = f"model.source={source}", "lora.rank=2"
    whole, other = new_run("whole", *settings).attempt(), new_run("other", *settings).attempt(stop_at=2)
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/checkpoints/step-00000002").symlink_to(other.path / "checkpoints/step-00000002")
    linked = new_run("run", *settings).attempt(stop_at=3)
    shutil.rmtree(other.path)
    assert files_in(linked.attempt().path / "model") == files_in(whole.path / "model")


@pytest.mark.slow
def test_new_tokens_need_their_tables_trained_and_an_adapter_is_no_source(new_run, model_folder):
    source = model_folder("llama")
    settings = f"model.source={source}", "lora.rank=2", "model.config.vocab_size=105"
    assert any("Name it in lora.also_train" in each for each in new_run("frozen", *settings).attempt().events("init"))
    done = new_run("run", *settings, "lora.also_train=embed_tokens,lm_head").attempt()
    assert not any("is frozen" in each for each in done.events("init"))
    (base := load_model(source)).resize_token_embeddings(105)
    adapted = with_adapter(base, done.path / "adapter")(input_ids=IDS).logits
    assert distance(adapted, logits_of(load_model(done.path / "model"), IDS)) < 1e-5
    with pytest.raises(InputError, match="is an adapter"):
        new_run("next", f"model.source={done.path / 'adapter'}").attempt()


def _full_disk():
    return patch("meshwright.trainer.frozen_weights.TileFile.write", side_effect=OSError(errno.ENOSPC, "No space"))


@pytest.mark.slow
def test_no_step_is_trained_if_the_frozen_weights_cannot_be_kept(new_run, source):
    failed = new_run("run", f"model.source={source}", "lora.rank=2", "layout.dp=2")
    with pytest.raises(RunError, match=r"frozen weights.*rank 0 could not write .*: No space"):
        failed.attempt(plant=_full_disk)
    assert RunFolder(failed.path).last_step() == 0
    assert failed.attempt().column("step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_callback_sees_the_merged_weights(new_run, source):
    settings = "lora.rank=2", "layout.tp=2", "run.callbacks=tests.support.callbacks:SaveWeights"
    done = new_run("run", f"model.source={source}", *settings).attempt()
    torch.testing.assert_close(torch.load(done.path / "gathered.pt"), load_file(done.path / "model/model.safetensors"))


@pytest.mark.slow
def test_verify_compares_the_adapters_gradients(source, tmp_path):
    data = f"data.train={save_tokens(tmp_path / 'ids.npy', 4000)}", "data.seq_len=24"
    words = f"model.source={source}", *data, "lora.rank=2", "train.z_loss=0.01", "layout.tp=2", "--nproc", "2"
    assert "70 " in run(*MESHWRIGHT, "verify", *words).stdout
