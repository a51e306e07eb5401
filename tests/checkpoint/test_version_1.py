"""Every later Meshwright must load a checkpoint of format version 1.

NEVER REGENERATE tests/fixtures/checkpoint-v1 OR THE VALUES BELOW. They stand for the checkpoints on users' disks: when
a test here fails, it is the code that must change. Eight ranks (tp=2 pp=2 dp=2) saved step 3 of a run with dropout,
whose sixth step begins the second epoch. The digests and losses are those of that run, uninterrupted.
"""

import hashlib
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.checkpoint.saved import contents
from tests.support.program import MESHWRIGHT, read_lines, run

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
WEIGHTS_SHA256 = "0673fdaf7d62a93631694e5f7f1f07b84ab1c526714f504e163ecfc22798caed"
BATCH_DIGESTS = ["f714bb1b83d46b2b", "e544583de72da4df", "c1e9ad7f5715cdad"]
LOSSES = [5.939625054597855, 5.680380791425705, 5.5084685161709785]


def test_it_verifies(cli):
    assert cli("inspect", FIXTURE / "run").out.startswith("step-00000003  ok")


def test_it_exports_the_same_weights(cli, tmp_path):
    cli("export", FIXTURE / "run", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    assert hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest() == WEIGHTS_SHA256
    assert (tmp_path / "tokenizer.json").exists()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("resumed"), dirs_exist_ok=True)
    run(*MESHWRIGHT, "train", "run/run.toml", "layout.tp=1", "layout.pp=1", cwd=folder)
    return folder / "run"


def test_it_resumes_to_the_same_batches_and_losses(resumed):
    lines = read_lines(resumed / "metrics.jsonl")
    assert lines[:3] == read_lines(FIXTURE / "run" / "metrics.jsonl")
    assert [line["batch_digest"] for line in lines[3:]] == BATCH_DIGESTS
    assert [line["loss"] for line in lines[3:]] == pytest.approx(LOSSES, rel=1e-5)


def test_the_export_of_a_finished_run_is_its_own_model_byte_for_byte(resumed, cli, tmp_path):
    cli("export", resumed, tmp_path)
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= contents(tmp_path).keys()
    assert contents(tmp_path) == contents(resumed / "model")
