"""Granite: a Llama with four multipliers."""

from meshwright.models.config_keys import ConfigKeys
from meshwright.models.llama.config import read_biases, read_decoder
from meshwright.models.llama.spec import Llama


def read_granite(keys: ConfigKeys) -> Llama:
    return Llama(
        **read_decoder(keys.with_defaults(max_position_embeddings=2048), "GraniteForCausalLM"),
        **read_biases(keys),
        embedding_multiplier=keys.number("embedding_multiplier", 1),
        residual_multiplier=keys.number("residual_multiplier", 1),
        attention_multiplier=keys.number("attention_multiplier", 1),
        logits_multiplier=1 / keys.number("logits_scaling", 1),
    )
