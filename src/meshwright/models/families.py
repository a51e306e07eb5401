"""The hand-tuned families, by the `model_type` of their config.json."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from meshwright.errors import InputError
from meshwright.models.config_keys import INERT_KEYS, ConfigKeys, NotHandTuned
from meshwright.models.granite import read_granite
from meshwright.models.llama.config import read_llama, read_mistral, read_qwen2, read_qwen3
from meshwright.models.moe.families import read_granite_moe, read_mixtral, read_qwen2_moe, read_qwen3_moe
from meshwright.models.phi3 import read_phi3
from meshwright.spec.model import ModelSpec

FAMILIES: dict[str, Callable[[ConfigKeys], ModelSpec]] = {
    "granite": read_granite,
    "granitemoe": read_granite_moe,
    "llama": read_llama,
    "ministral": partial(read_mistral, architecture="MinistralForCausalLM"),
    "mistral": read_mistral,
    "mixtral": read_mixtral,
    "phi3": read_phi3,
    "qwen2": read_qwen2,
    "qwen2_moe": read_qwen2_moe,
    "qwen3": read_qwen3,
    "qwen3_moe": read_qwen3_moe,
}


def parse_config(config: Mapping[str, Any], origin: str, ignore_keys: Collection[str] = ()) -> ModelSpec:
    """`origin` names the file in errors. Raises NotHandTuned for a config that is left to transformers."""
    return read_config(config, origin, ignore_keys)[0]


def read_config(config: Mapping[str, Any], origin: str, ignore_keys: Collection[str]) -> tuple[ModelSpec, list[str]]:
    """The model, and the keys that were passed over."""
    family = config.get("model_type")
    if not isinstance(family, str):
        found = "is missing" if family is None else f"is {family!r}"
        raise InputError(f"{origin}: model_type {found}. Give the config.json of a Hugging Face model.")
    if family not in FAMILIES:
        raise NotHandTuned(f"{origin}: model_type={family!r} is not hand-tuned")
    keys = ConfigKeys(config, origin)
    model = FAMILIES[family](keys)
    for key in ("model_type", *INERT_KEYS, *ignore_keys):
        keys.take(key)
    keys.pass_over_the_rest()
    if keys.beyond:
        raise NotHandTuned(keys.beyond[0])
    return model, keys.passed_over
