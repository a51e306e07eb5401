"""The config.json of well-known models, in the spelling of transformers 4, with their published parameter counts."""

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


def _config(family, sizes, vocab, positions, **rest):
    return {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        **dict(zip(_SIZES, sizes, strict=True)),
        "vocab_size": vocab,
        "max_position_embeddings": positions,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "rms_norm_eps": 1e-6 if family.startswith("qwen") else 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.43.0",
        "use_cache": True,
        **rest,
    }


def llama3_scaling(factor=8.0):
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


_LLAMA2 = {"pretraining_tp": 1, "rope_scaling": None}
_LLAMA3 = _LLAMA2 | {"attention_bias": False, "attention_dropout": 0.0, "mlp_bias": False, "rope_theta": 500_000.0}
_LLAMA31 = _LLAMA3 | {"rope_scaling": llama3_scaling(), "eos_token_id": [128_001, 128_008, 128_009]}
_LLAMA32 = _LLAMA3 | {"rope_scaling": llama3_scaling(32.0), "head_dim": 64, "tie_word_embeddings": True}
_QWEN2 = {"rope_theta": 1e6, "use_sliding_window": False, "sliding_window": 131_072, "max_window_layers": 28}
_QWEN25 = _QWEN2 | {"use_mrope": False, "max_window_layers": 24, "tie_word_embeddings": True}
_QWEN3 = _QWEN2 | {"sliding_window": None, "head_dim": 128, "attention_bias": False, "tie_word_embeddings": True}
_SMOL = {"rope_theta": 100_000.0, "tie_word_embeddings": True}
_8B = (32, 4096, 32, 8, 14_336)

PUBLISHED = {
    "Llama-2-7b": (_config("llama", (32, 4096, 32, 32, 11_008), 32_000, 4096, **_LLAMA2), 6_738_415_616),
    "Llama-3-8B": (_config("llama", _8B, 128_256, 8192, **_LLAMA3), 8_030_261_248),
    "Llama-3.1-8B": (_config("llama", _8B, 128_256, 131_072, **_LLAMA31), 8_030_261_248),
    "Llama-3.2-1B": (_config("llama", (16, 2048, 32, 8, 8192), 128_256, 131_072, **_LLAMA32), 1_235_814_400),
    "SmolLM2-135M": (_config("llama", (30, 576, 9, 3, 1536), 49_152, 8192, **_SMOL), 134_515_008),
    "TinyLlama-1.1B": (_config("llama", (22, 2048, 32, 4, 5632), 32_000, 2048, **_LLAMA2), 1_100_048_384),
    "Mistral-7B-v0.1": (_config("mistral", _8B, 32_000, 32_768, rope_theta=1e4, sliding_window=4096), 7_241_732_096),
    "Mistral-7B-v0.3": (_config("mistral", _8B, 32_768, 32_768, rope_theta=1e6, sliding_window=None), 7_248_023_552),
    "Qwen2-7B": (_config("qwen2", (28, 3584, 28, 4, 18_944), 152_064, 131_072, **_QWEN2), 7_615_616_512),
    "Qwen2.5-0.5B": (_config("qwen2", (24, 896, 14, 2, 4864), 151_936, 32_768, **_QWEN25), 494_032_768),
    "Qwen3-0.6B": (_config("qwen3", (28, 1024, 16, 8, 3072), 151_936, 40_960, **_QWEN3), 596_049_920),
}
