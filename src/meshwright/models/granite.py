"""Granite: a Llama with four multipliers."""

from typing import Any

from meshwright.models.config_keys import ConfigKeys
from meshwright.models.llama.config import read_biases, read_decoder
from meshwright.models.llama.spec import Llama


def read_granite(keys: ConfigKeys) -> Llama:
    shared = read_decoder(keys.with_defaults(max_position_embeddings=2048), "GraniteForCausalLM")
    return Llama(**shared, **read_biases(keys), **read_multipliers(keys))


def read_multipliers(keys: ConfigKeys) -> dict[str, Any]:
    names = ("embedding_multiplier", "residual_multiplier", "attention_multiplier")
    return {name: keys.number(name, 1) for name in names} | {"logits_multiplier": 1 / keys.number("logits_scaling", 1)}
