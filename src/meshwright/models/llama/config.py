"""The keys of config.json that Llama, Mistral and Qwen share, and the few in which they differ."""

from typing import Any

from meshwright.errors import InputError
from meshwright.models.config_keys import ConfigKeys
from meshwright.models.llama.rope import read_rope
from meshwright.models.llama.spec import Llama

_MOST_LAYERS = 10_000
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_decoder(keys: ConfigKeys, architecture: str, may_rotate_part: bool = False) -> dict[str, Any]:
    """The fields of `Llama` that all of its look-alikes read alike."""
    # The first conversions of Llama spelled it LLaMA.
    if str(keys.left.get("architectures")).lower() == str([architecture]).lower():
        keys.take("architectures")
    keys.require("architectures", [architecture])
    keys.require("is_causal", True)
    keys.expect("hidden_act", "silu", "swish")
    keys.expect("attention_dropout", 0.0)
    hidden, heads, vocab = (keys.size(key) for key in ("hidden_size", "num_attention_heads", "vocab_size"))
    kv_heads, head_dim = keys.size("num_key_value_heads", heads), keys.size("head_dim", hidden // heads)
    max_positions = keys.size("max_position_embeddings")
    rope = read_rope(keys, max_positions, may_rotate_part)
    rotated = int(head_dim * rope.fraction)
    if heads % kv_heads:
        raise InputError(f"{keys.origin}: num_key_value_heads={kv_heads} must divide num_attention_heads={heads}.")
    if rotated % 2 or not 0 < rotated <= head_dim:
        what = "head_dim" if rope.fraction == 1 else "part of head_dim"
        raise InputError(f"{keys.origin}: rotary positions need an even {what}, and it is {rotated}.")
    if rope.kind == "longrope" and {len(each) for each in rope.divisors} != {rotated // 2}:
        raise InputError(f"{keys.origin}: short_factor and long_factor must each have {rotated // 2} numbers.")
    return {
        "layers": keys.size("num_hidden_layers", most=_MOST_LAYERS),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "mlp_width": keys.size("intermediate_size"),
        "vocab": vocab,
        "tied_embedding": keys.flag("tie_word_embeddings"),
        "norm_eps": keys.number("rms_norm_eps", 1e-6),
        "rope": rope,
        "max_positions": max_positions,
        "padding_id": _read_padding_id(keys, vocab),
        "init_std": keys.number("initializer_range", 0.02),
    }


def read_windows(keys: ConfigKeys, layers: int, first_sliding: int) -> dict[str, Any]:
    """The layers from `first_sliding` on have the window, unless `layer_types` says which."""
    types = keys.take("layer_types", [])
    if not isinstance(types, list) or any(each not in (_FULL, _SLIDING) for each in types):
        raise InputError(f"{keys.origin}: layer_types={types!r} is not implemented. Use {_FULL} or {_SLIDING}.")
    # transformers would refuse the trained model's folder, and only after the run.
    if types and len(types) != layers:
        raise InputError(
            f"{keys.origin}: layer_types has {len(types)} entries for num_hidden_layers={layers}. "
            "Give one for each layer, or remove the key."
        )
    full = frozenset(n for n in range(layers) if (types[n] == _FULL if types else n < first_sliding))
    if len(full) < layers and keys.left.get("sliding_window") is not None:
        return {"sliding_window": keys.size("sliding_window"), "full_attention_layers": full}
    keys.take("sliding_window")
    if _SLIDING in types:
        raise InputError(f"{keys.origin}: layer_types asks for sliding_attention, but no sliding_window is in use.")
    return {}


def read_biases(keys: ConfigKeys) -> dict[str, Any]:
    attention = keys.flag("attention_bias")
    return {"qkv_bias": attention, "out_bias": attention, "mlp_bias": keys.flag("mlp_bias")}


def read_llama(keys: ConfigKeys) -> Llama:
    shared = read_decoder(keys.with_defaults(max_position_embeddings=2048), "LlamaForCausalLM")
    return Llama(
        **shared, **read_biases(keys), unobeyed_window=read_windows(keys, shared["layers"], 0).get("sliding_window")
    )


def read_mistral(keys: ConfigKeys, architecture: str = "MistralForCausalLM") -> Llama:
    keys.with_defaults(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096)
    shared = read_decoder(keys, architecture)
    keys.require("attention_bias", False)
    keys.require("mlp_bias", False)
    return Llama(**shared, **read_windows(keys, shared["layers"], 0))


def read_qwen2(keys: ConfigKeys) -> Llama:
    return Llama(**_read_qwen(keys, "Qwen2ForCausalLM"), qkv_bias=keys.require("attention_bias", True))


def read_qwen3(keys: ConfigKeys) -> Llama:
    shared, bias = _read_qwen(keys.with_defaults(head_dim=128), "Qwen3ForCausalLM"), keys.flag("attention_bias")
    return Llama(**shared, qkv_bias=bias, out_bias=bias, qk_norm=True)


def _read_qwen(keys: ConfigKeys, architecture: str) -> dict[str, Any]:
    keys.with_defaults(max_position_embeddings=32_768, num_key_value_heads=32, sliding_window=4096)
    shared = read_decoder(keys, architecture)
    keys.require("mlp_bias", False)
    if not keys.flag("use_sliding_window"):
        keys.take("sliding_window")
    return shared | read_windows(keys, shared["layers"], keys.size("max_window_layers", 28, least=0))


def _read_padding_id(keys: ConfigKeys, vocab: int) -> int | None:
    padding_id = keys.take("pad_token_id")
    if padding_id is None:
        return None
    if type(padding_id) is not int or not -vocab <= padding_id < vocab:
        raise InputError(f"{keys.origin}: pad_token_id={padding_id!r} is outside the vocabulary of {vocab}.")
    return padding_id % vocab
