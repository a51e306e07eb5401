import codecs
import re

import pytest

from meshwright.errors import InputError
from meshwright.spec.overrides import flatten
from meshwright.spec.settings import RunConfig

TOML = """\
[model]
source = "modèle"

[optimizer]
lr = 1e-3
betas = [0.8, 0.9]

[layout]
tp = 2
"""
EXPECTED = RunConfig(model={"source": "modèle"}, optimizer={"lr": 1e-3, "betas": (0.8, 0.9)}, layout={"tp": 2})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "run.toml").write_text(TOML, encoding="utf-8")
    return tmp_path / "run.toml"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "utf-16"), (codecs.BOM_UTF16_BE, "utf-16-be"), (b"", "utf-32")],
)
def test_a_file_in_any_marked_encoding(path, mark, encoding, newline):
    path.write_bytes(mark + TOML.replace("\n", newline).encode(encoding))
    assert RunConfig.load(path) == EXPECTED


def test_overrides_change_only_their_keys_and_the_last_wins(path):
    config = RunConfig.load(path, "layout.tp=8", "layout.tp=4", "optimizer.clip=0.5")
    assert config == EXPECTED.replace(layout={"tp": 4}, optimizer={"clip": 0.5})
    assert (config.layout.tp, config.optimizer.clip, config.optimizer.lr) == (4, 0.5, 1e-3)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.steps", "1e3", 1000),
        ("train.steps", "10_000", 10_000),
        ("train.seed", str(2**63 - 1), 2**63 - 1),
        ("train.precision", "BF16", "bf16"),
        ("optimizer.lr", " 3e-5 ", 3e-5),
        ("optimizer.betas", "0.8,0.9", (0.8, 0.9)),
        ("optimizer.betas", "[0.8, 0.9]", (0.8, 0.9)),
        ("layout.order", '["dp", "PP", "cp", "tp"]', ("dp", "pp", "cp", "tp")),
        ("layout.sequence_parallel", "False", False),
        ("layout.recompute", "none", "none"),
        ("layout.schedule", "1F1B", "1f1b"),
        ("layout.zero", "0", 0),
        ("model.ignore_keys", "a,b", ("a", "b")),
        ("run.dir", "1e5", "1e5"),
        ("run.dir", "runs/lr=0.1", "runs/lr=0.1"),
        ("run.dir", "'my run'", "my run"),
        ("run.dir", 'C:\\new "é"', 'C:\\new "é"'),
    ],
)
def test_bare_values_are_read_by_type_and_survive_a_round_trip(path, key, text, value):
    config = RunConfig.load(None, f"{key}={text}")
    assert flatten(config.model_dump())[key] == value
    path.write_text(config.to_toml(), encoding="utf-8")
    assert RunConfig.load(path) == config


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("optimizer.weight_decy", "optimizer.weight_decay"),
        ("optimiser.lr", "optimizer.lr"),
        ("train.lr", "optimizer.lr"),
        ("tp", "layout.tp"),
        ("layout.micro-batch", "layout.micro_batch"),
        ("train.batch", "train.global_batch"),
        ("schedule", "optimizer.schedule or layout.schedule"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(key, meant):
    with pytest.raises(InputError, match=re.escape(f"{key} is not a setting. Did you mean {meant}?")):
        RunConfig.load(None, f"{key}=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("layout.tp=0", "layout.tp=.*greater than or equal to 1"),
        ("layout.tp=1.5", "layout.tp=.*integer"),
        ("layout.tp=two", "layout.tp='two'.*integer"),
        ("layout.tp=1e999999999", "layout.tp=.*integer"),
        ("layout.zero=4", "layout.zero=.*3"),
        ("layout.order=tp,tp,pp,dp", "each axis once"),
        ("layout.sequence_parallel=maybe", "layout.sequence_parallel='maybe'.*boolean"),
        ("optimizer.lr=nan", "optimizer.lr="),
        ("optimizer.lr=0,001", "optimizer.lr='0,001'.*number"),
        ("optimizer.betas=0.9", "optimizer.betas=.*too few"),
        ("optimizer.betas=0.9,1", "optimizer.betas=.*less than 1"),
        ("model.dropout=1", "model.dropout=.*less than 1"),
        ("model.source=", "model.source=''"),
        ("train.precision=fp16", "train.precision='fp16'.*'bf16'"),
        ("optimizer.decay_steps=5", "belongs to schedule=wsd"),
        ("optimizer.schedule=constant optimizer.final_lr_fraction=0", "belongs to schedule=cosine or wsd"),
        ("layout.schedule=gpipe layout.virtual_stages=2", "interleaved schedule takes 2 or more"),
        ("layout=2", "layout is a section.*layout.tp"),
        ("layout.tp", "Write key=value"),
        ("layout..tp=2", "Write key=value"),
        ("layout.tp=2 layout.tp.size=2", "tp has a value"),
        ("layout.tp=0 train.steps=0", r"train.steps=.*\nlayout.tp="),
    ],
)
def test_a_wrong_override_is_explained(overrides, message):
    with pytest.raises(InputError, match=message):
        RunConfig.load(None, *overrides.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"layout.tp = true", "layout.tp=True: it must be a finite number"),
        (b"optimizer.lr = false", "optimizer.lr=False: it must be a finite number"),
        (b"run.dir = 2024-01-01", "run.dir=.*string"),
        (b"[[layout]]\ntp = 2", "layout is a section"),
        (b"version = 2", "Upgrade Meshwright"),
        (b"[layout]\ntp = 2\ntp = 4\n", "run.toml is not valid TOML.*'tp = 4'"),
        (b"[layout]\ntp =", "run.toml is not valid TOML"),
        ("[layout]\ntp =\u00a02\n".encode(), r"line 2.*'tp =\\xa02'"),
        (TOML.encode("cp1252"), "line 2: .*Save the file as UTF-8"),
    ],
)
def test_a_wrong_file_is_explained(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        RunConfig.load(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.toml"):
        RunConfig.load(tmp_path / "absent.toml")
