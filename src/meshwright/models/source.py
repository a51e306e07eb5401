"""What the `model` settings name: a preset, a config.json, a folder, a hub repository or the user's own module."""

import importlib.util
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from meshwright.config.files import is_hub_name, locate_folder, read_json_object
from meshwright.config.settings import ModelSettings
from meshwright.errors import InputError
from meshwright.models.config_keys import NotHandTuned
from meshwright.models.config_notes import notes_on_keys, notes_on_overrides
from meshwright.models.config_spelling import overridden
from meshwright.models.families import parse_config, read_config
from meshwright.models.presets import PRESETS
from meshwright.models.routing_bias import BIAS_FILE
from meshwright.models.wrapped.anatomy import Origin
from meshwright.models.wrapped.deepseek import SIZES, sketch_deepseek
from meshwright.models.wrapped.spec import Wrapped
from meshwright.notices import Note
from meshwright.retries import retried
from meshwright.spec.model import ModelSpec
from meshwright.storage.files import place

PROCESSOR_FILES = "*processor_config.json"


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    config: dict[str, Any]
    """It is empty for the user's own module."""
    folder: Path | None
    """Where weights and a tokenizer may lie. A preset and a lone config file have none."""
    implementation: str = "hand-tuned"
    reason: str = "They cover this config."
    """For that implementation."""
    notes: tuple[Note, ...] = ()

    @property
    def is_wrapped(self) -> bool:
        return self.implementation != "hand-tuned"

    @property
    def design(self) -> str | None:
        """For the user's own module, which has no config: a digest of its layers' classes and switches."""
        if not isinstance(self.spec, Wrapped) or self.config:
            return None
        return xxhash.xxh3_64_hexdigest(" ".join(kind.design for kind in self.spec.anatomy.layers).encode())


@retried
def open_model_source(
    settings: ModelSettings, download: Sequence[str] = (), kept: dict[str, Any] | None = None
) -> ModelSource:
    """From the hub or an object store, config.json is fetched along with the files that match `download`.

    `kept` is the config that a checkpoint has of this source, which is then not opened.
    """
    if settings.factory:
        folder = locate_folder(settings.source, download) if settings.source and kept is None else None
        origin = Origin(settings.factory, factory=settings.factory, folder=str(Path.cwd()))
        return ModelSource(_open_wrapped(origin), {}, folder, "factory", f"It comes from {settings.factory}.")
    source = settings.source
    if source is None:
        raise InputError("model.source is not set. Give a hub name, a folder, a config.json, or a preset such as tiny.")
    try:
        given, name, folder = _find_config(source, download) if kept is None else (kept, source, None)
    except OSError as error:
        raise InputError(f"Cannot open model.source={source}: {error}") from error
    overrides, ignored = settings.config or {}, settings.ignore_keys
    config, name = overridden(given, overrides), name + " with model.config" * bool(overrides)

    def notes(unread: Sequence[str], read: Callable[[dict[str, Any]], object]) -> tuple[Note, ...]:
        return (*notes_on_keys(unread, config, name, overrides), *notes_on_overrides(given, overrides, read))

    try:
        if settings.implementation == "transformers" and isinstance(config.get("model_type"), str):
            raise NotHandTuned(f"{name}: model.implementation=transformers is set")
        model, unread = read_config(config, name, ignored)
        return ModelSource(model, config, folder, notes=notes(unread, lambda keys: parse_config(keys, name, ignored)))
    except NotHandTuned as reason:
        if settings.implementation == "hand-tuned":
            raise InputError(
                f"{reason}. Leave model.implementation out, and transformers' own code trains it."
            ) from None
        origin = transformers_origin(config, name, ignored, str(reason))
        from meshwright.models.wrapped import from_transformers

        told = notes(
            [key for key in from_transformers.unread_keys(origin) if key not in ignored],
            lambda keys: from_transformers.read_config(transformers_origin(keys, name, ignored, "")).to_dict(),
        )
        own_code = " The code that auto_map names is not run." * ("auto_map" in config)
        return ModelSource(_open_wrapped(origin), config, folder, "transformers", f"{reason}.{own_code}", told)


def open_for_pricing(settings: ModelSettings) -> ModelSpec:
    """As `open_model_source`, but no preset needs more than its sizes."""
    overrides = settings.config or {}
    is_sketched = settings.source == "deepseek-v3" and not settings.factory and settings.implementation != "hand-tuned"
    if is_sketched and all(key in SIZES and type(value) is int for key, value in overrides.items()):
        config, name, _ = _find_config("deepseek-v3", ())
        return sketch_deepseek(overridden(config, overrides), name)
    return open_model_source(settings).spec


def transformers_origin(config: dict[str, Any], name: str, ignore_keys: Collection[str], needed_for: str) -> Origin:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"{needed_for}, so it needs transformers: pip install 'meshwright[transformers]'.")
    kept = dict(config)
    if kept.pop("quantization_config", None) and "quantization_config" not in ignore_keys:
        raise InputError(
            f"{name}: quantization_config is not implemented. Use the model's weights in fp32, bf16 or fp16. To plan, "
            "or to start from random weights, set model.config.quantization_config=null."
        )
    return Origin(f"{name} (model_type={config['model_type']})", json.dumps(kept))


def _open_wrapped(origin: Origin) -> ModelSpec:
    from meshwright.models.wrapped.opening import open_wrapped

    return open_wrapped(origin)


def _find_config(source: str, download: Sequence[str]) -> tuple[dict[str, Any], str, Path | None]:
    """The config, its name in errors, and its folder."""
    path = place(source).expanduser()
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
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise InputError(f"model.source={source} is an adapter. Give its merged model, which a run leaves in model/.")
    if path.is_dir() or (is_hub_name(source) and path.suffix.lower() != ".json"):
        folder = locate_folder(source, ["config.json", "generation_config.json", BIAS_FILE, PROCESSOR_FILES, *download])
        return read_json_object(folder / "config.json"), f"{source}/config.json", folder
    raise InputError(f"model.source={source} is not a file, a folder, a hub name or a preset ({', '.join(PRESETS)}).")
