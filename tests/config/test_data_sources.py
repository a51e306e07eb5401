import tomllib
from pathlib import Path

import pytest

from meshwright import RunConfig
from meshwright.errors import InputError

MIXTURE = (("web/a.jsonl", 0.7), ("code/*.py", 0.3))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def typed(value):
    return RunConfig.load(None, f"data.train={value}").data.train


@pytest.mark.parametrize(
    "value",
    [
        '[{path = "web/a.jsonl", weight = 0.7}, {path = "code/*.py", weight = 0.3}]',
        '{"web/a.jsonl" = 0.7, "code/*.py" = 0.3}',
        '[["web/a.jsonl", 0.7], ["code/*.py", 0.3]]',
        '[[0.7, "web/a.jsonl"], [0.3, "code/*.py"]]',
        '[0.7, "web/a.jsonl", 0.3, "code/*.py"]',
        '["0.7", "web/a.jsonl", "0.3", "code/*.py"]',
        '["web/a.jsonl:0.7", "code/*.py:30%"]',
        '"web/a.jsonl:0.7,code/*.py:0.3"',
    ],
)
def test_every_form_of_toml_also_works_on_the_command_line(value):
    config = RunConfig(**tomllib.loads(f"data.train = {value}\ndata.validation = {value}"))
    assert config.data.train == config.data.validation == typed(value) == MIXTURE
    assert RunConfig(**tomllib.loads(config.to_toml())) == config.replace(train={"seed": 0}) == config


@pytest.mark.parametrize(
    "value",
    [
        "web/a.jsonl:70%, code/*.py:30 %",
        "web/a.jsonl=.7,code/*.py=3e-1,",
        "[web/a.jsonl:0.7,code/*.py:0.3]",
        "0.7 web/a.jsonl 0.3 code/*.py",
        "0.7,web/a.jsonl,0.3,code/*.py",
        "web/a.jsonl,0.7,code/*.py,0.3",
        '{"web/a.jsonl": 0.7, "code/*.py": 0.3}',
        '[{"path": "web/a.jsonl", "weight": 0.7}, {"path": "code/*.py", "weight": 0.3}]',
    ],
)
def test_forms_of_the_command_line(value):
    assert typed(value) == MIXTURE


def test_lists_without_weights_dotted_keys_and_python_paths():
    assert typed("a,b") == typed("[a, b]") == typed('["a", "b"]') == (("a", None), ("b", None))
    assert RunConfig.load(None, "data.train.a.txt=2", "data.train.b=1").data.train == (("a.txt", 2), ("b", 1))
    assert RunConfig(data={"train": {Path("a"): 2}}).data.train == (("a", 2),)
    assert RunConfig(data={"train": Path("a,b")}).data.train == "a,b"


@pytest.mark.parametrize("name", ["a,b", "run:2", "year=2024", "[draft]", "{x}", "1 a 2 b"])
def test_what_exists_is_one_path_however_odd_its_name(name):
    Path(name).mkdir()
    Path(name, "x.txt").touch()
    assert typed(name) == name
    assert typed(f"{name}/*.txt") == f"{name}/*.txt"
    assert RunConfig(data={"train": [name, "other"]}).data.train == ((name, None), ("other", None))


def test_folders_named_by_numbers_are_no_weights():
    Path("2023").mkdir()
    assert typed("2023,web") == (("2023", None), ("web", None))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("a:1,b", "b has no weight"),
        ("a:0,b:1", "a has the weight 0"),
        ("a:-1,b:2", "a has the weight -1"),
        ("a:1e999,b:2", "a has the weight 1e999"),
        ("{a=nan}", "a has the weight nan"),
        ("{a=true}", "a has the weight True"),
        ("{a=1,a=2}", "no valid TOML"),
        ('{"a":1,"a":2}', "no valid TOML"),
        ("[{path=a,weight=1}]", "no valid TOML"),
        ('[{path="a",wieght=1}]', "wieght"),
        ('[0.5,"a",0.5]', "0.5 is not a path"),
        ("a,,b", "must not be empty"),
        ("[]", "must be a path"),
    ],
)
def test_refuses_what_is_unclear(value, message):
    with pytest.raises(InputError, match=rf"data\.train=.*{message}"):
        typed(value)
