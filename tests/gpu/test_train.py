"""`meshwright train` on cards, with the device and the precision left to their defaults."""

import shutil
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

from tests.support.attempts import events, numbers
from tests.support.oracle import batches, load_model, summed_loss
from tests.support.program import MESHWRIGHT, ROOT, Program, read_lines, run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.slow
def test_a_run_learns_and_leaves_a_model(on_cards, tmp_path):
    text, run_dir = Path(textwrap.__file__), tmp_path / "run"
    words = ["model.source=tiny", f"data.train={text}", "data.seq_len=128", "train.steps=40", "optimizer.lr=3e-3"]
    with Program(
        *MESHWRIGHT, "train", *words, "layout.micro_batch=4", f"run.dir={run_dir}", env=on_cards(1)
    ) as program:
        program.finish(timeout_s=800)

    metrics = read_lines(run_dir / "metrics.jsonl")
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 2
    assert all(line["mfu"] > 0 and line["peak_memory_bytes"] > 0 for line in metrics)
    ids = torch.tensor(list(text.read_bytes()[: 128 * 129])).view(128, 129)
    exported_loss = summed_loss(load_model(run_dir / "model"), ids[:, :-1], ids[:, 1:]).item() / 128**2
    assert exported_loss == pytest.approx(sum(line["loss"] for line in metrics[-10:]) / 10, abs=0.2)
    settings = tomllib.loads((run_dir / "run.toml").read_text())
    assert (settings["run"]["device"], settings["train"]["precision"]) == ("cuda", "bf16")
    assert (settings["train"]["compile"], settings["train"]["one_pass_update"]) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_deterministic_run_resumes_bit_for_bit_from_overlapped_saves(on_cards, tmp_path, precision):
    words = ["model.source=tiny", f"data.train={textwrap.__file__}", "data.seq_len=512", "model.dropout=0.1"]
    words += ["train.global_batch=2"]
    words += ["train.steps=8", "train.deterministic=true", f"train.precision={precision}", "checkpoint.every=3"]

    def train(name):
        with Program(*MESHWRIGHT, "train", *words, f"run.dir={tmp_path / name}", env=on_cards(1)) as program:
            program.finish(timeout_s=400)
        return numbers(tmp_path / name)

    whole = train("whole")
    # This one was copied to the host while step 4 ran.
    shutil.copytree(tmp_path / "whole/checkpoints/step-00000003", tmp_path / "resumed/checkpoints/step-00000003")
    assert train("resumed") == (whole[0][3:], whole[1])


WRONG_CUDNN = """
from meshwright.ops import attention
class Operators:
    def __getattr__(self, name):
        real = getattr(torch.ops.aten, name)
        is_wrong = name == "_scaled_dot_product_cudnn_attention_backward" and torch.distributed.get_rank() == 0
        return (lambda *args, **keys: [1.1 * x for x in real(*args, **keys)]) if is_wrong else real
attention._aten = Operators()
"""


def test_a_wrong_kernel_is_named_and_replaced_before_step_1(on_cards, tmp_path):
    words = ["model.source=tiny", f"data.train={textwrap.__file__}", "data.seq_len=64", "train.steps=1"]

    def train(name, setup):
        program = run(*MESHWRIGHT, "train", *words, f"run.dir={tmp_path / name}", env=on_cards(1, setup=setup))
        (record,) = (event for event in read_lines(tmp_path / name / "events.jsonl") if event["kind"] == "kernels")
        return program.stderr, record, read_lines(tmp_path / name / "metrics.jsonl")[0]["grad_norm"]

    console, record, norm = train("wrong", WRONG_CUDNN)
    sound_console, sound_record, sound_norm = train("sound", "")
    assert "warning: The kernel `cuDNN attention` differs from plain torch by 1.0e-01" in console
    assert (record["step"], list(record["rejected"])) == (0, ["cuDNN attention"])
    assert (record["in_use"]["attention"], sound_record["in_use"]["attention"]) == (
        "flash attention",
        "cuDNN attention",
    )
    assert "The kernel" not in sound_console
    assert {"adamw_pass", "swiglu_backward", "cross_entropy_in_place"} < set(record["in_use"]["compiled"].split(", "))
    assert norm == pytest.approx(sound_norm, rel=5e-3)


@pytest.mark.hub
@pytest.mark.slow
def test_the_smollm2_example_at_tp_2_pp_2_is_killed_resumes_and_exports(on_cards, smollm2, tmp_path):
    run_dir, text, once = tmp_path / "run", Path(textwrap.__file__), str(tmp_path / "killed")
    words = [ROOT / "examples/smollm2.toml", f"data.train={text}", "layout.tp=2", "layout.pp=2", f"run.dir={run_dir}"]
    words += [
        "data.seq_len=64",
        "train.global_batch=2",
        "train.steps=4",
        "optimizer.warmup_steps=1",
        "checkpoint.every=2",
    ]
    env = on_cards(
        4,
        f"if (step, rank) == (4, 3) and not os.path.exists({once!r}):",
        f"    while not os.path.exists({str(run_dir / 'checkpoints/step-00000002')!r}): time.sleep(0.1)",
        f"    os.mkdir({once!r}), os.kill(os.getpid(), 9)",
    )
    with Program(*MESHWRIGHT, "train", *words, env=env) as program:
        program.finish(timeout_s=800)
    (restart,) = events(run_dir, "restart")
    assert restart.startswith("Rank 3 was killed by signal 9")
    assert "from the checkpoint of step 2; 1 step(s) will be redone" in restart
    assert all("on 4 cuda rank(s): tp=2 cp=1 pp=2" in message for message in events(run_dir, "layout"))
    assert events(run_dir, "kernel_rejected") == []

    run(*MESHWRIGHT, "export", run_dir, tmp_path / "exported")
    ((tokens, labels),) = batches(text, smollm2, 64, 2, 1)[0]
    with torch.no_grad():
        models = smollm2, run_dir / "model", tmp_path / "exported"
        before, after, exported = (summed_loss(load_model(m), tokens, labels).item() / 128 for m in models)
    assert read_lines(run_dir / "metrics.jsonl")[0]["loss"] == pytest.approx(before, rel=2e-2)
    assert exported == after < before - 0.1


@pytest.mark.slow
def test_copies_to_memory_overlap_the_passes_and_give_back_the_same_bits(on_cards, tmp_path):
    words = ["model.source=tiny", f"data.train={textwrap.__file__}", "data.seq_len=64", "train.global_batch=2"]
    words += ["train.steps=7", "train.deterministic=true", "layout.dp=2", "layout.zero=1", "checkpoint.every=100"]
    once = str(tmp_path / "killed")
    kill = f"if (step, rank) == (5, 1) and not os.path.exists({once!r}): os.mkdir({once!r}), os.kill(os.getpid(), 9)"
    for name, env in (("true", on_cards(2, kill)), ("false", on_cards(2, kill))):
        with Program(
            *MESHWRIGHT, "train", *words, f"checkpoint.memory={name}", f"run.dir={tmp_path / name}", env=env
        ) as program:
            program.finish(timeout_s=400)
    assert " in memory; " in events(tmp_path / "true", "restart")[0]
    assert numbers(tmp_path / "true") == numbers(tmp_path / "false")
