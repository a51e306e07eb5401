"""The two spellings of a config.json, transformers 4's and 5's: overriding a key in either, and writing both."""

from collections.abc import Mapping
from typing import Any

from meshwright.config.overrides import merged
from meshwright.config.values import NULL
from meshwright.errors import InputError

# Version 5 keeps in `rope_parameters` what version 4 has at the top, and in `rope_scaling`.
_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")
_KIND = ("rope_type", "type")
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_NEOX_KEYS = {name: key for key, name in _NEOX_NAMES.items()}
_OLD_ROPE_KEYS = {*_AT_THE_TOP, "rope_scaling", "rope_local_base_freq"}
# Families that are new in version 5 are not listed: it would take their `rope_scaling` for all layers.
_THETAS_BY_LAYER_TYPE: dict[str, dict[str, str]] = {
    "gemma3": {"sliding_attention": "rope_local_base_freq"},
    "gemma3n": {"sliding_attention": "rope_local_base_freq"},
    "modernbert-decoder": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    "olmo3": {},
}
# Version 4 takes `type` and the factors there, and no other key.
_STRICT_ABOUT_SCALING = ("olmo", "olmo2", "phi3")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys of model.config. RoPE's may be spelled otherwise than the config spells them."""
    result, changes = dict(config), {key: _with_nulls(value) for key, value in overrides.items()}
    for key in [key for key in changes if key.endswith("_config") and isinstance(config.get(key), dict)]:
        if isinstance(changes[key], dict):
            result[key] = overridden(config[key], changes.pop(key))
    # Version 5 stores what these imply, and then goes by that alone.
    if changes.keys() & {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}:
        result.pop("layer_types", None)
    if "rope_parameters" in config or changes.keys() & _NEOX_NAMES:
        changes = {_NEOX_KEYS.get(key, key): value for key, value in changes.items()}
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(changes.get(key) or {}, dict):
            raise InputError(f"model.config.{key} is a table. Set a key of it, such as model.config.{key}.factor.")
    if not changes.keys() & {*_OLD_ROPE_KEYS, "rope_parameters"}:
        return merged(result, changes)
    if _is_by_layer_type(config.get("rope_parameters")):
        if stray := changes.keys() & _OLD_ROPE_KEYS:
            raise InputError(
                f"model.config.{min(stray)}: this model has RoPE for each type of layer. "
                f"Set model.config.rope_parameters.TYPE.KEY, for {' or '.join(config['rope_parameters'])}."
            )
        return merged(result, changes)
    if "rope_parameters" in changes and changes["rope_parameters"] is None:
        changes["rope_scaling"] = changes.pop("rope_parameters")
    result, changes = _in_old_spelling(result), _in_old_spelling({"model_type": config.get("model_type")} | changes)
    # The keys of another kind of scaling mean nothing to the new one.
    if _kind(changes.get("rope_scaling")) not in (None, _kind(result.get("rope_scaling"))):
        result.pop("rope_scaling", None)
    result = merged(result, changes)
    if changes.get("rope_scaling") and _kind(result["rope_scaling"]) is None:
        raise InputError(
            f"model.config sets RoPE's {', '.join(changes['rope_scaling'])}, which has no effect without a type of "
            "scaling. Check the name, or add one, such as model.config.rope_scaling.rope_type=linear."
        )
    return result


def combined(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Two sets of overrides as one, in which the later wins however each spells RoPE."""
    is_plain = not any(_is_by_layer_type(each.get("rope_parameters")) for each in (earlier, later))
    if is_plain and earlier and later and earlier != later:
        earlier, later = _in_old_spelling(earlier), _in_old_spelling(later)
        if _kind(later.get("rope_scaling")) not in (None, _kind(earlier.get("rope_scaling"))):
            earlier.pop("rope_scaling", None)
    return merged(earlier, later)


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(each) for key, each in value.items()}
    return [_with_nulls(each) for each in value] if isinstance(value, list) else None if value == NULL else value


def _kind(rope: Any) -> Any:
    return next((rope[key] for key in _KIND if key in rope), None) if isinstance(rope, dict) else None


def _is_by_layer_type(rope: Any) -> bool:
    return isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values())


def _in_old_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    old = {key: value for key, value in config.items() if key != "rope_parameters"}
    tables = [table for key in ("rope_parameters", "rope_scaling") if isinstance(table := config.get(key), dict)]
    if rope := {key: value for table in tables for key, value in table.items()}:
        old |= {key: rope[key] for key in _AT_THE_TOP if key in rope}
        scaling = {key: value for key, value in rope.items() if key not in _AT_THE_TOP}
        if scaling:
            old["rope_scaling"] = None if set(scaling) <= {*_KIND} and _kind(scaling) == "default" else scaling
        elif old.get("rope_scaling"):
            del old["rope_scaling"]
    if str(config.get("model_type")).startswith("gpt_neox"):
        old |= {name: old[key] for key, name in _NEOX_NAMES.items() if key in old}
    return old


def in_both_spellings(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers 4 passes over `rope_parameters`, and would take its own defaults in silence."""
    result = dict(config) | {"dtype": dtype, "torch_dtype": dtype}
    if isinstance(config.get("text_config"), dict):
        result["text_config"] = in_both_spellings(config["text_config"], dtype)
    rope, family = config.get("rope_parameters"), str(config.get("model_type")).removesuffix("_text")
    if isinstance(rope, dict) and not _is_by_layer_type(rope):
        result |= _in_old_spelling(result)
    elif isinstance(rope, dict) and family in _THETAS_BY_LAYER_TYPE:
        result |= _in_old_spelling({"rope_parameters": rope.get("full_attention")})
        for kind, key in _THETAS_BY_LAYER_TYPE[family].items():
            result |= {key: theta} if (theta := (rope.get(kind) or {}).get("rope_theta")) else {}
    if family in _STRICT_ABOUT_SCALING and isinstance(scaling := result.get("rope_scaling"), dict):
        top = {key: value for key, value in scaling.items() if key == "original_max_position_embeddings"}
        factors = {key: value for key, value in scaling.items() if key not in (*_KIND, *top)}
        factors |= {"factor": float(factors["factor"])} if isinstance(factors.get("factor"), int) else {}
        if _kind(scaling) in ("linear", "dynamic", "longrope"):
            result = top | result | {"rope_scaling": {"type": _kind(scaling), **factors}}
    return result
