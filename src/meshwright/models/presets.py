"""Models that can be named without a download, as Hugging Face configs. They start from random weights."""

from typing import Any


def _llama(layers: int, hidden: int, heads: int, kv_heads: int, mlp_width: int, **rest: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp_width,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **rest,
    }


def _llama3(layers: int, hidden: int, heads: int, mlp_width: int, small: bool = False) -> dict[str, Any]:
    """The shapes of Llama 3.1, and of the small models of Llama 3.2."""
    return _llama(
        layers,
        hidden,
        heads,
        8,
        mlp_width,
        vocab_size=128_256,
        tie_word_embeddings=small,
        max_position_embeddings=131_072,
        bos_token_id=128_000,
        eos_token_id=128_001,
        rope_theta=500_000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 32.0 if small else 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    )


def _mixtral(layers: int, hidden: int, heads: int, mlp_width: int, loss_weight: float, **rest: Any) -> dict[str, Any]:
    keys = {"vocab_size": 32_000, "rope_theta": 1e6} | rest
    return _llama(layers, hidden, heads, 8, mlp_width, **keys) | {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": loss_weight,
    }


def _qwen3_moe(layers: int, hidden: int, heads: int, expert_width: int) -> dict[str, Any]:
    keys = {"vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    return _llama(layers, hidden, heads, 4, 8 * expert_width, **keys) | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 128,
        "moe_intermediate_size": expert_width,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.001,
    }


# As it was pretrained, before its context was extended, and without its layer for a second token.
_DEEPSEEK_V3 = _llama(61, 7168, 128, 128, 18_432, vocab_size=129_280, max_position_embeddings=4096) | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _llama(4, 128, 8, 4, 384, vocab_size=257, max_position_embeddings=2048),
    "llama2-7b": _llama(32, 4096, 32, 32, 11_008, vocab_size=32_000, max_position_embeddings=4096),
    "llama3-1b": _llama3(16, 2048, 32, 8192, small=True),
    "llama3-3b": _llama3(28, 3072, 24, 8192, small=True),
    "llama3-8b": _llama3(32, 4096, 32, 14_336),
    "llama3-70b": _llama3(80, 8192, 64, 28_672),
    "llama3-405b": _llama3(126, 16_384, 128, 53_248),
    "tiny-moe": _mixtral(4, 128, 8, 192, 0.02, vocab_size=257, max_position_embeddings=2048),
    "mixtral-8x7b": _mixtral(32, 4096, 32, 14_336, 0.02, max_position_embeddings=32_768),
    "mixtral-8x22b": _mixtral(56, 6144, 48, 16_384, 0.001, max_position_embeddings=65_536),
    "qwen3-30b-a3b": _qwen3_moe(48, 2048, 32, 768),
    "qwen3-235b-a22b": _qwen3_moe(94, 4096, 64, 1536),
    "deepseek-v3": _DEEPSEEK_V3,
}
