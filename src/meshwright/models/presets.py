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


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _llama(4, 128, 8, 4, 384, vocab_size=257, max_position_embeddings=2048),
    "llama2-7b": _llama(32, 4096, 32, 32, 11_008, vocab_size=32_000, max_position_embeddings=4096),
    "llama3-1b": _llama3(16, 2048, 32, 8192, small=True),
    "llama3-3b": _llama3(28, 3072, 24, 8192, small=True),
    "llama3-8b": _llama3(32, 4096, 32, 14_336),
    "llama3-70b": _llama3(80, 8192, 64, 28_672),
    "llama3-405b": _llama3(126, 16_384, 128, 53_248),
}
