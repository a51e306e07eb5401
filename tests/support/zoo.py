"""Any causal LM of transformers, shrunk to a toy and saved with random weights."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 10**7
_SIZES = {
    "vocab_size": 101,
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "word_embed_proj_dim": 32,
    "max_position_embeddings": 64,
    "sliding_window": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rotary_dim": 4,
    **dict.fromkeys(("intermediate_size", "ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("decoder_layers", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "eos_token_id"), 1),
    "num_experts_per_tok": 2,
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    "v_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "pad_token_id": 0,
    "is_decoder": True,
    "initializer_range": 0.1,
}


class NotShrunk(Exception):
    """These sizes make no small model of that type which transformers itself can run."""


def small_config(model_type, **changes):
    usual = transformers.AutoConfig.for_model(model_type)
    is_settable = {
        key: hasattr(usual, key) and not isinstance(getattr(type(usual), key, 0), property) for key in _SIZES
    }
    keys = {key: size for key, size in _SIZES.items() if is_settable[key]}
    if "kv_lora_rank" in keys:
        keys = {key: size for key, size in keys.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    if not getattr(usual, "sliding_window", None):
        keys.pop("sliding_window", None)
    for key, value in usual.to_dict().items():
        if ("drop" in key or "jitter" in key) and isinstance(value, float):
            keys[key] = 0.0
    return transformers.AutoConfig.for_model(model_type, **keys | changes)


def save_small_model(model_type, folder, **changes):
    try:
        config = small_config(model_type, **changes)
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
        assert size < _MOST_PARAMETERS, f"it has {size} parameters"
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            for parameter in model.parameters():
                # Ones and zeros would hide a parameter that is misplaced or left out.
                parameter += (0.2 if parameter.ndim < 2 else 0.02) * torch.randn_like(parameter)
        model(input_ids=torch.randint(101, (2, 24)), use_cache=False).logits.sum().backward()
        model.save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    except Exception as error:
        raise NotShrunk(f"{type(error).__name__}: {error}"[:200]) from error
    return folder
