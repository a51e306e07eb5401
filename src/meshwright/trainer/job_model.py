"""A job's model and its first weights: from their source or, where a resumed run's is gone, from the run's folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from meshwright.config.files import is_downloaded, is_hub_name, locate_folder
from meshwright.config.settings import ModelSettings
from meshwright.data.tokenize.folder import TOKENIZER_FILES
from meshwright.errors import InputError
from meshwright.models.config_spelling import combined
from meshwright.models.export import CARRIED_FILE
from meshwright.models.pretrained import PretrainedWeights, open_carried, open_pretrained
from meshwright.models.source import ModelSource, open_model_source
from meshwright.models.tuning_notes import notes_on_tuning
from meshwright.models.weight_files import FORMATS, has_readable_weights, sign_of_weights
from meshwright.notices import Note
from meshwright.spec.params import Arrangement
from meshwright.storage.cache import local_folder
from meshwright.storage.files import place
from meshwright.storage.objects import ObjectPath, is_url
from meshwright.trainer.compiling import Decide
from meshwright.trainer.past import Saved


class JobWeights(NamedTuple):
    init: str
    pretrained: PretrainedWeights | None
    """Of a resumed run it may be missing, or hold the carried tensors alone."""
    origin: str | None
    """A fingerprint of the pretrained weights."""
    arrangement: Arrangement
    """Of the export."""
    carried: str | None
    """The name under which the run's folder keeps what training leaves as it is."""
    notes: list[Note]


def open_job_model(settings: ModelSettings, saved: Saved | None) -> tuple[ModelSettings, ModelSource]:
    """The settings come back naming the model that the checkpoint has stood in for, if it has."""
    if saved is None:
        return settings, open_model_source(settings, TOKENIZER_FILES)
    earlier, kept = saved.settings["model"], saved.manifest.state.config
    # The checkpoint's config has the earlier overrides in it.
    overrides: dict[str, Any] = {"config": combined(earlier.get("config") or {}, settings.config or {}) or None}
    if not settings.name:
        keys = {"source", "factory", "implementation", "ignore_keys"} - {*settings.model_dump(exclude_defaults=True)}
        settings = ModelSettings(
            **settings.model_dump() | {key: earlier[key] for key in keys if key in earlier} | overrides
        )
        return settings, open_model_source(settings, kept=kept)
    path = Path(settings.source or "").expanduser()
    is_complete = path.exists() if settings.factory else path.is_file() or (path / "config.json").exists()
    if settings.source and saved.stands_in_for(settings.source, "model", "source", is_complete):
        settings = ModelSettings(**settings.model_dump() | {"source": earlier["source"]} | overrides)
        return settings, open_model_source(settings, kept=kept)
    return settings, open_model_source(settings, TOKENIZER_FILES)


def open_job_weights(settings: ModelSettings, source: ModelSource, saved: Saved | None, decide: Decide) -> JobWeights:
    module = saved.manifest.module if saved else None
    has_none = source.folder is None or not (
        is_downloaded(settings.source or "") or has_readable_weights(source.folder)
    )
    notes: list[Note] = []
    if saved and has_none and settings.init != "random" and saved.settings["model"].get("init") == "pretrained":
        init, pretrained, origin = "pretrained", _open_kept(source, saved), saved.manifest.state.origin
    elif not (saved and has_none and settings.init is None) and (weights := _open_weights(settings, source)):
        init, pretrained, origin = "pretrained", weights, decide(weights.fingerprint)
        notes += () if saved else weights.notes()
    else:
        init, pretrained, origin = "random", None, None
    notes += () if saved else _unused_weights(settings, source, init)
    notes += notes_on_tuning(source, init == "pretrained")
    # A hand-tuned family has one spelling for its exports, whichever its source had.
    arrangement = pretrained.arrangement if pretrained and source.is_wrapped else source.spec.arrange()
    tensors = [group.tensors for group in arrangement.carried]
    carried = xxhash.xxh3_64_hexdigest(repr((origin, tensors)).encode()) if tensors else None
    carried = carried and ((module and module.carried) or carried)
    return JobWeights(init, pretrained, origin, arrangement, carried, notes)


def _unused_weights(settings: ModelSettings, source: ModelSource, init: str) -> Iterator[Note]:
    path = place(settings.source or "").expanduser()
    # Of a folder in an object store, only a part has been downloaded.
    folder = path if isinstance(path, ObjectPath) and source.folder else source.folder
    if init == "pretrained":
        if folder and (folder / "adapter_config.json").exists():
            yield Note(f"The adapter in {settings.source} is not applied. To train on with it, merge it first.", True)
    elif folder and has_readable_weights(folder):
        yield Note(f"model.init=random, so the weights of {settings.source} are not used.")
    elif settings.init is None and path.name == "config.json" and has_readable_weights(path.parent):
        yield Note(
            f"{path} gives the architecture alone, so the run starts from random weights. For those beside it, give "
            "the folder as model.source. If random ones are meant, set model.init=random.",
            True,
        )


def _open_kept(source: ModelSource, saved: Saved) -> PretrainedWeights | None:
    if not (source.is_wrapped and (module := saved.manifest.module)):
        return None
    path = local_folder(saved.folder.carried(module.carried)) / CARRIED_FILE if module.carried else None
    return open_carried(path, {n: shape for group in module.stored for n, shape in group.tensors.items()}, source.spec)


def _open_weights(settings: ModelSettings, source: ModelSource) -> PretrainedWeights | None:
    if settings.init == "random":
        return None
    if source.folder is None:
        if settings.init == "pretrained":
            raise InputError(
                f"model.init=pretrained, but {settings.name} has no weights. "
                "Give a folder or a hub name as model.source, or set model.init=random."
            )
        return None
    # A hub repository may hold weights in a format that is never downloaded. That must not pass for having none.
    name, folder = settings.source or "", source.folder
    if settings.init is None and not is_hub_name(name):
        sign = sign_of_weights(ObjectPath.parse(name)) if is_url(name) else sign_of_weights(folder)
        if not sign:
            return None
    for single, pattern in FORMATS.items() if is_downloaded(name) else ():
        if has_readable_weights(folder := locate_folder(name, [pattern, f"{single}.index.json"])):
            break
    return open_pretrained(folder, source.spec)
