"""Bad input exits 2 before any rank starts, says what would work, and overwrites nothing."""

import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from meshwright.cli.main import main
from meshwright.models.presets import PRESETS
from tests.support.program import save_tokens


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """The message of a run that must be refused. The folder around it must be left as it was."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("meshwright.launch.local.run_locally", lambda *_: pytest.fail("the ranks were started"))
    save_tokens(tmp_path / "tokens.npy", 1000)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(*words):
        good = ["model.source=tiny", "data.train=tokens.npy", "data.seq_len=32", "run.dir=run", "run.device=cpu"]
        monkeypatch.setattr(sys, "argv", ["meshwright", "train", *good, *words])
        before = contents()
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert (stop.value.code, out, contents()) == (2, "", before)
        assert "Traceback" not in err
        return err

    return run


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("layout.cp=3", "multiple of 6, and 32 is not. Use cp=2 or cp=4, or seq_len=30"),
        ("layout.tp=9", "Use tp=8 or less"),
        ("layout.pp=5", "Use pp=4 or less"),
        ("layout.dp=3", "Use dp=2 or dp=4, or global_batch=9"),
        ("layout.tp=2 --nproc 3", "--nproc 2"),
        ("model.source=llama3-405b", "It would fit on"),
        ("run.cluster=dgx-h100", "describes cuda devices"),
        ("--nproc 0", "1 to 256 ranks"),
        ("layout.dp=100000", "use torchrun"),
        ("layout.schedule=gpipe layout.virtual_stages=2", "interleaved"),
        ("layuot.tp=2", "Did you mean layout.tp?"),
        ("optimizer.lr=fast", "optimizer.lr='fast'"),
        ("layout.tp = 2", "without spaces"),
        ("missing.toml", "Cannot read missing.toml"),
        ("model.source=tinny", "tiny, llama2-7b"),
        ("model.init=pretrained", "tiny has no weights"),
        ("data.train=nowhere", "nowhere"),
        ("data.seq_len=512", "too little data"),
        ("run.dir=tokens.npy", "Not a directory"),
        ("run.dir=~nobody-here/run", "names no user's home"),
        (f"data.tokenizer={'x' * 300}", "too long"),
        ("checkpoint.every=soon", "auto, never, a number of steps, or a duration"),
        ("checkpoint.mtbf=3", "with its unit"),
        ("checkpoint.every=5 checkpoint.mtbf=3h", "no effect"),
        ("run.dir=.", "tokens.npy"),
    ],
)
def test_settings_that_cannot_work(refusal, words, expected):
    assert expected in refusal(*words.split())


def test_a_token_outside_the_vocabulary(refusal):
    np.save("big.npy", np.arange(1000) % 258)
    assert "Token id 257 at position 257" in refusal("data.train=big.npy")


def test_a_missing_tensor(refusal, model_folder):
    shutil.copytree(model_folder("llama"), "model")
    tensors = load_file("model/model.safetensors")
    del tensors["model.layers.3.mlp.up_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, "model/model.safetensors")
    assert "lacks model.layers.3.mlp.up_proj.weight" in refusal("model.source=model")


def test_unreadable_weights_do_not_turn_into_random_ones(refusal, model_folder, tmp_path):
    shutil.copytree(model_folder("llama"), "model")
    (tmp_path / "model/model.safetensors").rename("model/pytorch_model.bin")
    assert "weights-only loader" in refusal("model.source=model")


def test_a_sliding_window_that_transformers_would_ignore(refusal, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["tiny"] | {"sliding_window": 16}))
    assert "Use data.seq_len=16 or less" in refusal("model.source=config.json")
