import json

import pytest

from meshwright.config import files
from meshwright.config.settings import RunConfig
from meshwright.errors import InputError
from meshwright.models.presets import PRESETS
from meshwright.models.source import open_model_source

TINY = json.dumps(PRESETS["tiny"], indent=2)


def open_source(source, *download):
    return open_model_source(RunConfig(model={"source": source}).model, download)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/own").mkdir(parents=True)
    (tmp_path / "models/own/config.json").write_text(TINY)
    return tmp_path / "models/own"


def test_a_preset_a_file_and_a_folder_give_the_same_model(folder):
    preset, file, local = map(open_source, ["tiny", folder / "config.json", "models/own"])
    assert preset.spec == file.spec == local.spec
    assert (preset.folder, file.folder, local.folder.absolute()) == (None, None, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_config_saved_on_windows(folder, encoding):
    (folder / "config.json").write_text(TINY, encoding=encoding, newline="\r\n")
    assert open_source(folder).config == PRESETS["tiny"]


def test_a_hub_name_downloads_only_what_is_asked_for(folder, monkeypatch):
    asked = {}

    def download(name, allow_patterns, **_):
        asked[name] = allow_patterns
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert open_source("owner/name-1.5", "tokenizer.json").folder == folder
    assert asked == {
        "owner/name-1.5": [
            "config.json",
            "generation_config.json",
            "routing_bias.json",
            "*processor_config.json",
            "tokenizer.json",
        ]
    }


def test_a_hub_failure_is_one_short_message(monkeypatch):
    def download(name, allow_patterns, **_):
        raise OSError("401 gated\nand a page of advice")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(InputError, match=r"owner/name is not a local folder.*\(401 gated\).*hf auth login"):
        open_source("owner/name")


def test_a_folder_named_as_a_preset_is_ambiguous(folder):
    folder.rename("llama3-8b")
    with pytest.raises(InputError, match=r"Write \./llama3-8b for the path"):
        open_source("llama3-8b")
    assert open_source("./llama3-8b").config == PRESETS["tiny"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "model.source is not set"),
        ("llama3-8B", "or a preset .*llama3-8b"),
        ("models/absent.json", "is not a file"),
        ("models", "Cannot read models/config.json"),
        ("models/own/model.safetensors", "Give the folder"),
        ("~no-such-user/model", "names no user's home"),
        pytest.param("x" * 300, "too long for a path", id="too-long"),
    ],
)
def test_a_source_that_is_no_model(folder, source, message):
    (folder / "model.safetensors").write_bytes(b"\xff")
    with pytest.raises(InputError, match=message):
        open_source(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1\n"b": 2}', "not valid JSON.*line 3"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "must hold a JSON object"),
        (b'{\n"caf\xe9": 1}', "line 2: .*Save the file as UTF-8"),
        pytest.param(b" " * (2**20 + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_a_file_that_is_no_config(folder, monkeypatch, content, message):
    monkeypatch.setattr(files, "_MOST_MIB", 1)
    (folder / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        open_source(folder)


@pytest.mark.parametrize(("quiet_s", "shows"), [(60, False), (0, True)])
def test_the_hubs_bars_show_only_when_a_download_takes_a_while(monkeypatch, folder, capsys, quiet_s, shows):
    def download(name, allow_patterns, tqdm_class):
        with tqdm_class(total=1, desc="Fetching") as bar:
            bar.update()
            bar.set_description("Download complete")
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("meshwright.config.files._QUIET_S", quiet_s)
    open_source("owner/name")
    assert bool(capsys.readouterr().err) == shows
