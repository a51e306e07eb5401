"""`meshwright train` from end to end."""

import math
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import torch

from tests.support.cases import assert_close_by_norm
from tests.support.oracle import batches, load_model, summed_loss, train_reference
from tests.support.program import MESHWRIGHT, read_lines, run, save_tokens
from tests.support.tiers import first_tier


@pytest.fixture
def text_folder(tmp_path):
    (folder := tmp_path / "some text").mkdir()
    (folder / "textwrap.py").write_bytes((Path(sysconfig.get_path("stdlib")) / "textwrap.py").read_bytes())
    return folder


@pytest.mark.parametrize(
    ("model", "layout"),
    first_tier(
        [
            ("mistral", ["layout.tp=4", "layout.dp=2", "layout.zero=3"]),
            ("qwen2-tied", ["layout.tp=4", "layout.pp=2"]),
            ("llama3-tied", ["layout.cp=2", "layout.pp=2", "layout.schedule=interleaved"]),
        ],
        every=3,
    ),
)
def test_a_run_and_its_exported_model_equal_the_oracle(tmp_path, model_folder, model, layout):
    data, source, run_dir = save_tokens(tmp_path / "tokens.npy", 10 * 32 + 1), model_folder(model), tmp_path / "run"
    settings = ["data.seq_len=32", "train.steps=4", "train.global_batch=4", f"run.dir={run_dir}"]
    optimizer = ["optimizer.lr=4e-3", "optimizer.eps=1e-3", "optimizer.warmup_steps=2", "optimizer.betas=0.8,0.9"]
    run(*MESHWRIGHT, "train", f"model.source={source}", f"data.train={data}", *settings, *optimizer, *layout)

    lrs = [2e-3, 4e-3, 2.2e-3, 4e-4]
    expected = train_reference(source, batches(data, None, 32, 4, 4), lrs, 1.0, (0.8, 0.9), 1e-3, 0.1)
    metrics = read_lines(run_dir / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert [line["lr"] for line in metrics] == pytest.approx(lrs)
    assert [line["loss"] for line in metrics] == pytest.approx(expected.losses, rel=1e-5)
    assert [line["grad_norm"] for line in metrics] == pytest.approx(expected.grad_norms, rel=1e-5)
    exported, original = load_model(run_dir / "model"), load_model(source)
    assert_close_by_norm(dict(exported.named_parameters()), expected.weights)
    assert exported.config.to_dict() | {"_name_or_path": ""} == original.config.to_dict() | {"_name_or_path": ""}
    assert not (run_dir / "model" / "tokenizer.json").exists()


@pytest.mark.slow
def test_the_run_folder_and_its_settings_repeat_the_run_on_another_layout(tmp_path, text_folder):
    import transformers

    (tmp_path / "run.toml").write_text('model.source = "tiny"\nmodel.dropout = 0.1\n[data]\nseq_len = 32\n')
    words = ["run.toml", "data.train=some text", "train.steps=6", "optimizer.lr=3e-3", "layout.dp=2", "--nproc", 4]
    program = run(*MESHWRIGHT, "train", *words, cwd=tmp_path)
    first = tmp_path / "runs" / "tiny"
    assert program.stdout.splitlines() == [program.stdout.strip()]
    assert str(first / "model") in program.stdout
    assert "step 6/6" in program.stderr
    resolved = tomllib.loads((first / "run.toml").read_text())
    devices = math.prod(resolved["layout"][axis] for axis in ("tp", "cp", "pp", "dp"))
    assert (resolved["version"], devices, resolved["data"]["tokenizer"]) == (1, 4, "bytes")
    assert "Planned for nominal speeds: tp, cp, pp, micro_batch" in program.stderr
    assert all(event.keys() >= {"time", "kind", "severity", "message"} for event in read_lines(first / "events.jsonl"))
    metrics = read_lines(first / "metrics.jsonl")
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 0.5
    assert metrics[0]["loss"] == pytest.approx(math.log(257), rel=0.02)
    for line in metrics:
        assert line["tokens_per_s"] * line["step_time_s"] == pytest.approx(8 * 32)
        assert 0 < line["mfu_causal"] < line["mfu"]
        assert line["peak_memory_bytes"] > 16 * 853_376 / 4
    tokenizer = transformers.AutoTokenizer.from_pretrained(first / "model")
    assert tokenizer("def é")["input_ids"] == list("def é".encode())
    assert load_model(first / "model").config.eos_token_id == 256

    other = ["layout.tp=1", "layout.cp=2", "layout.pp=2", "layout.dp=1", f"run.dir={tmp_path / 'again'}"]
    run(*MESHWRIGHT, "train", first / "run.toml", *other)
    again = read_lines(tmp_path / "again" / "metrics.jsonl")
    assert [line["batch_digest"] for line in again] == [line["batch_digest"] for line in metrics]
    assert len({line["batch_digest"] for line in again}) == 6
    assert [line["loss"] for line in again] == pytest.approx([line["loss"] for line in metrics], rel=1e-5)


@pytest.mark.slow
def test_a_script_without_a_main_guard_can_train_twice(tmp_path, text_folder):
    (script := tmp_path / "script.py").write_text(
        "import meshwright\n"
        "config = meshwright.RunConfig(model={'source': 'tiny'}, data={'train': 'some text', 'seq_len': 16})\n"
        "for precision in ('fp32', 'bf16'):\n"
        "    changed = config.replace(train={'steps': 2, 'precision': precision}, run={'dir': precision})\n"
        "    result = meshwright.train(changed, nproc=2)\n"
        "    print(result.step, result.loss, result.model_dir)\n"
    )
    fp32, bf16 = (line.split() for line in run(sys.executable, script, cwd=tmp_path).stdout.splitlines())
    assert (fp32[0], bf16[0]) == ("2", "2")
    assert 0 < abs(float(fp32[1]) - float(bf16[1])) < 0.05
    assert load_model(bf16[2]).lm_head.weight.shape == (257, 128)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_starts_at_the_loss_of_transformers_and_lowers_it(smollm2, tmp_path, text_folder):
    import transformers

    settings = ["data.seq_len=128", "train.global_batch=2", "train.steps=4", "optimizer.lr=1e-4"]
    words = [f"model.source={smollm2}", f"data.train={text_folder}", "layout.tp=2", "layout.pp=2", *settings]
    run(*MESHWRIGHT, "train", *words, "train.compile=false", "checkpoint.every=never", f"run.dir={tmp_path / 'run'}")
    ((tokens, labels),) = batches(text_folder, smollm2, 128, 2, 1)[0]
    with torch.no_grad():
        before, after = (summed_loss(load_model(m), tokens, labels) / 256 for m in (smollm2, tmp_path / "run/model"))
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(before.item(), rel=1e-5)
    assert after < before - 0.1
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(m) for m in (tmp_path / "run/model", smollm2))
    assert ours("def wrap(text):") == theirs("def wrap(text):")
