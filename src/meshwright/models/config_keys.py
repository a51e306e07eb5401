"""Reading a Hugging Face config.json, as transformers 4 or 5 spells it, so that no key is passed over in silence."""

import sys
from collections.abc import Mapping
from typing import Any, Self

from meshwright.errors import InputError

# Keys that describe the file, its storage or text generation, and never the training arithmetic.
INERT_KEYS = frozenset(
    """
    _name_or_path _commit_hash _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled
    transformers_version transformers.js_config torch_dtype dtype use_cache pretraining_tp is_llama_config bos_token_id
    eos_token_id gradient_checkpointing return_dict output_attentions output_hidden_states id2label label2id
    chunk_size_feed_forward unsloth_version unsloth_fixed max_length max_sequence_length do_sample temperature top_k
    top_p num_beams repetition_penalty is_decoder _from_model_config torchscript use_bfloat16 tf_legacy_loss
    min_length early_stopping num_beam_groups diversity_penalty typical_p length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate remove_invalid_values
    tokenizer_class cache_implementation
    """.split()  # noqa: SIM905
)
# What other families, or a model's own code, compute otherwise for. Each is listed with the values that do nothing.
_FEATURES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        quantization_config compression_config quantization add_cross_attention is_encoder_decoder pruned_heads
        tie_encoder_decoder rope_interleaved use_mrope use_sliding_window use_qk_norm qk_layernorm clip_qkv alibi
        use_alibi attn_logit_softcapping final_logit_softcapping
        """.split(),  # noqa: SIM905
        (False, {}, []),
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), (0, 1)),
    **dict.fromkeys(("use_rope", "embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
}
_LARGEST_SIZE = 2**31 - 1


class NotHandTuned(Exception):
    """A config that the hand-tuned blocks cannot express, and that transformers may. The message says why."""


class ConfigKeys:
    """A JSON object whose keys are taken one by one, so that whatever nobody took can be named."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.left = dict(values)
        self.origin = origin
        self.beyond: list[str] = []
        """What the hand-tuned blocks cannot express. Reading goes on, to refuse what transformers would not obey."""
        self.passed_over: list[str] = []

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

    def numbers(self, key: str) -> tuple[float, ...]:
        values = self.take(key)
        if not isinstance(values, list):
            raise self._wrong(key, values, "a list of positive numbers")
        return tuple(ConfigKeys({key: value}, self.origin).number(key) for value in values)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.take(key, default)
        if type(value) is not bool:
            raise self._wrong(key, value, "true or false")
        return value

    def table(self, key: str) -> dict[str, Any]:
        value = self.take(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, value, "an object")
        return value

    def require(self, key: str, *implemented: Any) -> Any:
        """For a key whose other values transformers would not obey either."""
        value = self.take(key, implemented[0])
        if value not in implemented:
            choices = " or ".join(map(repr, implemented))
            raise InputError(
                f"{self.origin}: {key}={value!r} is not implemented. Meshwright trains {key}={choices}. "
                f"If that is what you want, set model.config.{key}=null."
            )
        return implemented[implemented.index(value)]

    def expect(self, key: str, *hand_tuned: Any) -> Any:
        """For a key whose other values are left to transformers."""
        value = self.take(key, hand_tuned[0])
        if value not in hand_tuned:
            self.beyond.append(f"{self.origin}: {key}={value!r} is not hand-tuned")
            return hand_tuned[0]
        return hand_tuned[hand_tuned.index(value)]

    def with_defaults(self, **defaults: Any) -> Self:
        """What transformers assumes for a key that the file leaves out."""
        self.left = defaults | self.left
        return self

    def untaken(self) -> list[str]:
        return [key for key, value in self.left.items() if value is not None]

    def pass_over_the_rest(self) -> None:
        """transformers does not read these for this model either. But one that asks for a known feature is refused."""
        unread = [key for key in self.untaken() if self.left[key] not in _FEATURES.get(key, ())]
        if asked := [key for key in unread if key in _FEATURES]:
            raise InputError(
                f"{self.origin}: {', '.join(asked)} is not implemented. If it has no effect on the model's "
                f"arithmetic, set model.ignore_keys={','.join(asked)}."
            )
        self.passed_over += unread

    def _wrong(self, key: str, value: Any, wanted: str) -> InputError:
        found = "is missing" if value is None else f"is {value!r}"
        how = {str: ", without quotes", float: ", without a point" * ("whole" in wanted)}.get(type(value), "")
        return InputError(f"{self.origin}: {key} {found}; it must be {wanted}{how}.")
