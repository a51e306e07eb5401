"""What a run says of the keys of a config that do nothing, and of overrides that do nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from meshwright.config.overrides import flatten
from meshwright.errors import InputError
from meshwright.models.config_keys import INERT_KEYS, NotHandTuned
from meshwright.models.config_spelling import overridden
from meshwright.notices import Note

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
"""They matter to the export, whatever they do to the model."""


def notes_on_keys(
    unread: Sequence[str], config: Mapping[str, Any], name: str, overrides: Mapping[str, Any]
) -> Iterator[Note]:
    """`unread` is dotted. An override of such a key is refused."""
    values = flatten(config)
    unread = [key for key in unread if key.rpartition(".")[2] not in INERT_KEYS]
    for key in flatten(overrides):
        if any(f"{key}.".replace("rope_parameters.", "rope_scaling.").startswith(f"{each}.") for each in unread):
            inner = " The text model's keys are under model.config.text_config." * ("text_config" in config)
            raise InputError(f"model.config.{key} would have no effect: {config['model_type']} has no such key.{inner}")
    if named := [key for key in unread if values.get(key, key) is not None]:
        message = f"{name}: passed over {', '.join(named)}, which transformers does not read for this model either."
        own_code = " The code that auto_map names is not run, and may compute otherwise." * ("auto_map" in config)
        yield Note(message + own_code, bool(own_code))


def notes_on_overrides(
    given: Mapping[str, Any], overrides: Mapping[str, Any], read: Callable[[dict[str, Any]], object]
) -> Iterator[Note]:
    """`read` gives what decides the arithmetic. An override is idle if the model is the same without it."""
    config, idle = overridden(given, overrides), []
    for key in overrides.keys() - TOKEN_KEYS:
        # Without one of several, the config may be no model at all.
        with suppress(InputError, NotHandTuned):
            others = overridden(given, {other: value for other, value in overrides.items() if other != key})
            if others != config and (key in INERT_KEYS or read(others) == read(config)):
                idle.append(f"model.config.{key}")
    if idle:
        yield Note(f"The model that is trained is the same without {' or '.join(sorted(idle))}.", True)
