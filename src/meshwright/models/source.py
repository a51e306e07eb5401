"""What `model.source` names: a preset, a config.json, a folder or a hub repository."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.config.files import is_hub_name, locate_folder, read_json_object
from meshwright.config.settings import ModelSettings
from meshwright.errors import InputError
from meshwright.models.llama.config import parse_config
from meshwright.models.presets import PRESETS
from meshwright.spec.model import ModelSpec


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    config: dict[str, Any]
    folder: Path | None
    """Where weights and a tokenizer may lie. A preset and a lone config file have none."""


def open_model_source(settings: ModelSettings, download: Sequence[str] = ()) -> ModelSource:
    """From the hub, config.json is fetched along with the files that match `download`."""
    source = settings.source
    if source is None:
        raise InputError("model.source is not set. Give a hub name, a folder, a config.json, or a preset such as tiny.")
    try:
        config, origin, folder = _find_config(source, download)
    except OSError as error:
        raise InputError(f"Cannot open model.source={source}: {error}") from error
    return ModelSource(parse_config(config, origin, settings.ignore_keys), config, folder)


def _find_config(source: str, download: Sequence[str]) -> tuple[dict[str, Any], str, Path | None]:
    """The config, its name in errors, and its folder."""
    path = Path(source).expanduser()
    if source in PRESETS:
        if path.is_file() or (path / "config.json").exists():
            raise InputError(
                f"model.source={source} names both a preset and a path here. "
                f"Write ./{source} for the path, or run from another folder for the preset."
            )
        return PRESETS[source], source, None
    if path.is_file():
        if path.suffix.lower() in (".safetensors", ".bin", ".gguf", ".pt", ".pth"):
            raise InputError(f"model.source={source} is a file of weights. Give the folder that holds config.json.")
        return read_json_object(path), source, None
    if path.is_dir() or (is_hub_name(source) and path.suffix.lower() != ".json"):
        folder = locate_folder(source, ["config.json", "generation_config.json", *download])
        return read_json_object(folder / "config.json"), f"{source}/config.json", folder
    raise InputError(f"model.source={source} is not a file, a folder, a hub name or a preset ({', '.join(PRESETS)}).")
