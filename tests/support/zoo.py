"""Any causal LM of transformers, shrunk to a toy and saved with random weights."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.oracle import load_model, logits_of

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
    **dict.fromkeys(("mamba_chunk_size", "chunk_size", "mamba_d_state", "ssm_state_size", "state_size"), 8),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "linear_head_dim"), 8),
    "linear_num_heads": 2,
    "depth": 1,
    "out_hidden_size": 32,
    "pad_token_id": 0,
    "is_decoder": True,
    "initializer_range": 0.1,
}
_PARTICULAR = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 7},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "zaya": {"num_experts_per_tok": 1},
    "llama4_vision_model": {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 16},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {
        "d_model": 32,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 32},
    },
    "gemma3n_text": {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8},
    **{name: {"unpadded_vocab_size": 101, "swa_head_dim": 8} for name in ("inkling2_text", "inkling2_loop_text")},
    "longcat_flash": {"num_layers": 2, "head_dim": 8, "qk_head_dim": 16, "moe_topk": 2, "zero_expert_num": 2},
    "roc_bert": {"shape_vocab_size": 10},
    "xlnet": {"d_head": 8},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "xmod": {"default_language": "en_XX"},
    "gemma4_text": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 101, "global_head_dim": 16},
}


class NotShrunk(Exception):
    """These sizes make no small model of that type which transformers itself can run."""


def _small_keys(usual):
    known = {*usual.to_dict(), *usual.attribute_map}
    keys = {
        key: size
        for key, size in _SIZES.items()
        if key in known and not isinstance(getattr(type(usual), key, 0), property)
    }
    if "kv_lora_rank" in keys:
        keys = {key: size for key, size in keys.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    if not usual.to_dict().get("sliding_window"):
        keys.pop("sliding_window", None)
    for key, value in usual.to_dict().items():
        if ("drop" in key or "jitter" in key) and isinstance(value, float):
            keys[key] = 0.0
    for key in usual.sub_configs:
        if (part := getattr(usual, key, None)) is not None:
            keys[key] = {"model_type": part.model_type} | _small_keys(part)
    return keys | copy.deepcopy(_PARTICULAR.get(usual.model_type, {}))


def save_small_model(model_type, folder, **changes):
    try:
        keys = _small_keys(transformers.AutoConfig.for_model(model_type)) | changes
        config, auto = transformers.AutoConfig.for_model(model_type, **keys), transformers.AutoModelForCausalLM
        if hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            auto = transformers.AutoModelForImageTextToText
        with torch.device("meta"):
            size = auto.from_config(copy.deepcopy(config)).num_parameters()
        assert size < _MOST_PARAMETERS, f"it has {size} parameters"
        torch.manual_seed(0)
        model = auto.from_config(config).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                # Ones and zeros would hide a parameter that is misplaced or left out.
                parameter += (0.2 if parameter.ndim < 2 else 0.02) * torch.randn_like(parameter)
            # As in a trained model. Some types clear this row again as they load.
            if getattr(table := model.get_input_embeddings(), "padding_idx", None) is not None:
                table.weight[table.padding_idx] = 0
        model.save_pretrained(folder)
        logits_of(load_model(folder), torch.randint(101, (2, 24))).sum().backward()
    except Exception as error:
        raise NotShrunk(f"{type(error).__name__}: {error}"[:200]) from error
    return folder
