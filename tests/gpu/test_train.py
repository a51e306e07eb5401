"""`meshwright train` on one GPU, with the device and the precision left to their defaults."""

import os
import shutil
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

from tests.support.attempts import numbers
from tests.support.oracle import load_model, summed_loss
from tests.support.program import MESHWRIGHT, Program, read_lines

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def test_a_run_learns_and_leaves_a_model(device, tmp_path):
    text, run_dir = Path(textwrap.__file__), tmp_path / "run"
    words = ["model.source=tiny", f"data.train={text}", "data.seq_len=128", "train.steps=40", "optimizer.lr=3e-3"]
    first_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with Program(*MESHWRIGHT, "train", *words, "layout.micro_batch=4", f"run.dir={run_dir}", env=first_card) as program:
        program.finish(timeout_s=800)

    metrics = read_lines(run_dir / "metrics.jsonl")
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 2
    assert all(line["mfu"] > 0 and line["peak_memory_bytes"] > 0 for line in metrics)
    ids = torch.tensor(list(text.read_bytes()[: 128 * 129])).view(128, 129)
    exported_loss = summed_loss(load_model(run_dir / "model"), ids[:, :-1], ids[:, 1:]).item() / 128**2
    assert exported_loss == pytest.approx(sum(line["loss"] for line in metrics[-10:]) / 10, abs=0.2)
    settings = tomllib.loads((run_dir / "run.toml").read_text())
    assert (settings["run"]["device"], settings["train"]["precision"]) == (device, "bf16")


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_deterministic_run_resumes_bit_for_bit_from_overlapped_saves(device, tmp_path, precision):
    words = ["model.source=tiny", f"data.train={textwrap.__file__}", "data.seq_len=512", "model.dropout=0.1"]
    words += ["train.steps=8", "train.deterministic=true", f"train.precision={precision}", "checkpoint.every=3"]
    first_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}

    def train(name):
        with Program(*MESHWRIGHT, "train", *words, f"run.dir={tmp_path / name}", env=first_card) as program:
            program.finish(timeout_s=400)
        return numbers(tmp_path / name)

    whole = train("whole")
    # This one was copied to the host while step 4 ran.
    shutil.copytree(tmp_path / "whole/checkpoints/step-00000003", tmp_path / "resumed/checkpoints/step-00000003")
    assert train("resumed") == (whole[0][3:], whole[1])
