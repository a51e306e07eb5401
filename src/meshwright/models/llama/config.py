"""From a Hugging Face config.json, as transformers 4 or 5 spells it, to a ModelSpec."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.spec.model import ModelSpec, Rope

# What transformers assumes for a key that the file leaves out.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}

# Keys that describe the file, its storage or text generation, and never the training arithmetic.
_INERT_KEYS = frozenset(
    """
    _name_or_path _commit_hash _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled
    transformers_version transformers.js_config torch_dtype dtype use_cache pretraining_tp is_llama_config bos_token_id
    eos_token_id gradient_checkpointing return_dict output_attentions output_hidden_states id2label label2id
    chunk_size_feed_forward unsloth_version unsloth_fixed max_length max_sequence_length do_sample temperature top_k
    top_p num_beams repetition_penalty is_decoder _from_model_config torchscript use_bfloat16 tf_legacy_loss
    min_length early_stopping num_beam_groups diversity_penalty typical_p length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate remove_invalid_values
    tokenizer_class
    """.split()  # noqa: SIM905
)
# Features that do nothing while they are off. An unknown key gets no such credit: it could be use_rope=false.
_OFF_SWITCHES = (
    "add_cross_attention",
    "is_encoder_decoder",
    "pruned_heads",
    "rope_interleaved",
    "tie_encoder_decoder",
    "use_mrope",
    "use_sliding_window",
)
_LARGEST_SIZE = 2**31 - 1
_MOST_LAYERS = 10_000


class _Keys:
    """A JSON object whose keys are taken one by one, so that whatever nobody took can be refused."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.left = dict(values)
        self.origin = origin

    def take(self, key: str, default: Any = None) -> Any:
        value = self.left.pop(key, None)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        value = self.take(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, value, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        # Unlike a size, a number has no null that stands for its default.
        if self.left.get(key, 0) is None:
            raise InputError(f"{self.origin}: {key} is null. Give its value.")
        value = self.take(key, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.take(key, False)
        if type(value) is not bool:
            raise self._wrong(key, value, "true or false")
        return value

    def table(self, key: str) -> dict[str, Any]:
        value = self.take(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, value, "an object")
        return value

    def require(self, key: str, *implemented: Any) -> Any:
        value = self.take(key, implemented[0])
        if value not in implemented:
            choices = " or ".join(map(repr, implemented))
            raise InputError(f"{self.origin}: {key}={value!r} is not implemented. Meshwright trains {key}={choices}.")
        return implemented[implemented.index(value)]

    def untaken(self) -> list[str]:
        return [key for key, value in self.left.items() if value is not None]

    def refuse_the_rest(self) -> None:
        if unknown := [key for key in self.untaken() if self.left[key] or key not in _OFF_SWITCHES]:
            raise InputError(
                f"{self.origin}: {', '.join(unknown)} is not implemented. If it has no effect on the model's "
                f"arithmetic, set model.ignore_keys={','.join(unknown)}."
            )

    def _wrong(self, key: str, value: Any, wanted: str) -> InputError:
        found = "is missing" if value is None else f"is {value!r}"
        how = {str: ", without quotes", float: ", without a point" * ("whole" in wanted)}.get(type(value), "")
        return InputError(f"{self.origin}: {key} {found}; it must be {wanted}{how}.")


def parse_config(config: Mapping[str, Any], origin: str, ignore_keys: Collection[str] = ()) -> ModelSpec:
    """`origin` names the file in errors."""
    family = config.get("model_type")
    if family is None:
        raise InputError(f"{origin}: model_type is missing. Give the config.json of a Hugging Face model.")
    if not isinstance(family, str) or family not in _FAMILY_DEFAULTS:
        raise InputError(
            f"{origin}: model_type={family!r} is not implemented. Meshwright trains {', '.join(_FAMILY_DEFAULTS)}."
        )
    keys = _Keys({**_FAMILY_DEFAULTS[family], **config}, origin)
    keys.require("architectures", [f"{family.capitalize()}ForCausalLM"])
    keys.require("hidden_act", "silu", "swish")
    keys.require("attention_dropout", 0.0)
    keys.require("is_causal", True)

    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    layers, vocab = keys.size("num_hidden_layers", most=_MOST_LAYERS), keys.size("vocab_size")
    max_positions = keys.size("max_position_embeddings")
    if family in ("llama", "qwen3"):
        qkv_bias = out_bias = keys.flag("attention_bias")
    else:
        qkv_bias, out_bias = keys.require("attention_bias", family == "qwen2"), False
    model = ModelSpec(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=keys.size("num_key_value_heads", heads),
        head_dim=keys.size("head_dim", hidden // heads),
        mlp_width=keys.size("intermediate_size"),
        vocab=vocab,
        tied=keys.flag("tie_word_embeddings"),
        qkv_bias=qkv_bias,
        out_bias=out_bias,
        mlp_bias=keys.flag("mlp_bias") if family == "llama" else keys.require("mlp_bias", False),
        qk_norm=family == "qwen3",
        norm_eps=keys.number("rms_norm_eps", 1e-6),
        rope=_take_rope(keys, max_positions),
        max_positions=max_positions,
        sliding_window=_take_sliding_window(keys, family, layers),
        padding_id=_take_padding_id(keys, vocab),
        init_std=keys.number("initializer_range", 0.02),
    )
    if model.heads % model.kv_heads:
        raise InputError(f"{origin}: num_key_value_heads={model.kv_heads} must divide num_attention_heads={heads}.")
    if model.head_dim % 2:
        raise InputError(f"{origin}: rotary positions need an even head_dim, and it is {model.head_dim}.")
    for key in ("model_type", *_INERT_KEYS, *ignore_keys):
        keys.take(key)
    keys.refuse_the_rest()
    return model


def _take_rope(keys: _Keys, max_positions: int) -> Rope:
    keys.require("partial_rotary_factor", 1.0)
    old, new = keys.table("rope_scaling"), keys.table("rope_parameters")
    if old and new and old != new:
        raise InputError(f"{keys.origin}: rope_scaling and rope_parameters disagree. Keep one of them.")
    rope = _Keys(old or new, f"{keys.origin}, {'rope_scaling' if old else 'rope_parameters'}")
    rope.require("partial_rotary_factor", 1.0)
    theta = rope.number("rope_theta") if "rope_theta" in rope.left else keys.number("rope_theta", 10_000.0)
    keys.take("rope_theta")
    rope.left.setdefault("rope_type", rope.take("type"))
    match rope.require("rope_type", "default", "linear", "llama3"):
        case "linear":
            result = Rope(theta, rope.number("factor"))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            if high <= low:
                raise InputError(f"{rope.origin}: high_freq_factor={high} must exceed low_freq_factor={low}.")
            original = rope.size("original_max_position_embeddings", max_positions)
            result = Rope(theta, rope.number("factor"), low, high, original)
        case _:
            result = Rope(theta)
    if unknown := rope.untaken():
        raise InputError(f"{rope.origin}: {', '.join(unknown)} is not implemented for this rope_type.")
    return result


def _take_sliding_window(keys: _Keys, family: str, layers: int) -> int | None:
    layer_types = keys.take("layer_types", [])
    if not isinstance(layer_types, list) or any(t not in ("full_attention", "sliding_attention") for t in layer_types):
        raise InputError(f"{keys.origin}: layer_types={layer_types!r} is not implemented. Use full_attention.")
    # transformers would refuse the trained model's folder, and only after the run.
    if layer_types and len(layer_types) != layers:
        raise InputError(
            f"{keys.origin}: layer_types has {len(layer_types)} entries for num_hidden_layers={layers}. "
            "Give one for each layer, or remove the key."
        )
    slides = True
    if family.startswith("qwen"):
        first_sliding_layer = keys.size("max_window_layers", 28, least=0)
        any_layer = "sliding_attention" in layer_types if layer_types else first_sliding_layer < layers
        slides = keys.flag("use_sliding_window") and any_layer
    if slides and keys.left.get("sliding_window") is not None:
        return keys.size("sliding_window")
    keys.take("sliding_window")
    if "sliding_attention" in layer_types:
        raise InputError(f"{keys.origin}: layer_types asks for sliding_attention, but no sliding_window is in use.")
    return None


def _take_padding_id(keys: _Keys, vocab: int) -> int | None:
    padding_id = keys.take("pad_token_id")
    if padding_id is None:
        return None
    if type(padding_id) is not int or not -vocab <= padding_id < vocab:
        raise InputError(f"{keys.origin}: pad_token_id={padding_id!r} is outside the vocabulary of {vocab}.")
    return padding_id % vocab
