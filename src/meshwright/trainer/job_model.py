"""A job's model and its first weights: from their source or, where a resumed run's is gone, from the run's folder."""

from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from meshwright.config.files import is_hub_name, locate_folder, read_json_object
from meshwright.config.settings import ModelSettings
from meshwright.data.tokenizer import TOKENIZER_FILES, Tokenizer
from meshwright.errors import InputError
from meshwright.models.export import CARRIED_FILE
from meshwright.models.pretrained import WEIGHT_FILES, PretrainedWeights, has_weights, open_carried, open_pretrained
from meshwright.models.source import ModelSource, open_model_source
from meshwright.spec.params import Arrangement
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


def open_job_model(settings: ModelSettings, saved: Saved | None) -> tuple[ModelSettings, ModelSource]:
    """The settings come back naming the model that the checkpoint has stood in for, if it has."""
    if saved is None:
        return settings, open_model_source(settings, TOKENIZER_FILES)
    earlier, kept = saved.settings["model"], saved.manifest.state.config
    if not settings.name:
        keys = {"source", "factory", "implementation", "ignore_keys"} - {*settings.model_dump(exclude_defaults=True)}
        settings = ModelSettings(**settings.model_dump() | {key: earlier[key] for key in keys if key in earlier})
        return settings, open_model_source(settings, kept=kept)
    path = Path(settings.source or "").expanduser()
    is_complete = path.exists() if settings.factory else path.is_file() or (path / "config.json").exists()
    if settings.source and saved.stands_in_for(settings.source, "model", "source", is_complete):
        settings = settings.model_copy(update={"source": earlier["source"]})
        return settings, open_model_source(settings, kept=kept)
    return settings, open_model_source(settings, TOKENIZER_FILES)


def open_job_weights(settings: ModelSettings, source: ModelSource, saved: Saved | None, decide: Decide) -> JobWeights:
    module = saved.manifest.module if saved else None
    is_on_hub = is_hub_name(settings.source or "")
    has_none = source.folder is None or not (is_on_hub or has_weights(source.folder))
    if saved and has_none and settings.init != "random" and saved.settings["model"].get("init") == "pretrained":
        init, pretrained, origin = "pretrained", _open_kept(source, saved), saved.manifest.state.origin
    elif weights := _open_weights(settings, source):
        init, pretrained, origin = "pretrained", weights, decide(weights.fingerprint)
    else:
        init, pretrained, origin = "random", None, None
    # A hand-tuned family has one spelling for its exports, whichever its source had.
    arrangement = pretrained.arrangement if pretrained and source.is_wrapped else source.spec.arrange()
    tensors = [group.tensors for group in arrangement.carried]
    carried = xxhash.xxh3_64_hexdigest(repr((origin, tensors)).encode()) if tensors else None
    return JobWeights(init, pretrained, origin, arrangement, carried and ((module and module.carried) or carried))


def _open_kept(source: ModelSource, saved: Saved) -> PretrainedWeights | None:
    if not (source.is_wrapped and (module := saved.manifest.module)):
        return None
    path = saved.folder.carried(module.carried) / CARRIED_FILE if module.carried else None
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
    is_on_hub = is_hub_name(settings.source or "")
    if settings.init is None and not is_on_hub and not has_weights(source.folder):
        return None
    return open_pretrained(
        locate_folder(settings.source or "", WEIGHT_FILES) if is_on_hub else source.folder, source.spec
    )


def describe_for_export(
    source: ModelSource, tokenizer: Tokenizer | None, is_its_own: bool, saved: Saved | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """config.json and generation_config.json. With a foreign tokenizer, the source's special tokens mean nothing."""
    state = saved.manifest.state if saved else None
    if state and not source.folder and state.data.tokenizer == (tokenizer and tokenizer.fingerprint):
        special = {key: state.config[key] for key in ("bos_token_id", "eos_token_id") if key in state.config}
        return source.config | special, state.generation_config
    if tokenizer and not is_its_own and source.config:
        return source.config | {"bos_token_id": None, "eos_token_id": tokenizer.end_id}, None
    generation = source.folder / "generation_config.json" if source.folder else None
    return source.config, read_json_object(generation) if generation and generation.exists() else None
