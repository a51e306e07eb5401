"""The independent oracle: transformers and stock AdamW in one process. It uses nothing of Meshwright."""

import copy
from dataclasses import dataclass

import torch

from meshwright.data.corpus import open_corpus
from meshwright.data.sample.samples import Samples
from meshwright.data.tokenize.loading import load_tokenizer

# Nothing divides evenly: 3 KV groups, an MLP width and a vocabulary that are prime, and an odd number of layers.
_SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "intermediate_size": 37,
    "vocab_size": 101,
    "initializer_range": 0.1,
    "max_position_embeddings": 256,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {
    "llama": ("llama", {}),
    "llama2": ("llama", {"num_key_value_heads": 6, "pad_token_id": 0, "rms_norm_eps": 1e-2}),
    "llama3-tied": ("llama", {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE}),
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 257}),
    "qwen2-tied": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True, "vocab_size": 257}),
    "qwen3": ("qwen3", {"num_attention_heads": 5, "num_key_value_heads": 1}),
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.1}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 9.0]}
_MULTIPLIERS = {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.05,
    "logits_scaling": 8,
}
LOOK_ALIKES = {
    "window": ("mistral", {"sliding_window": 5}),
    "alternate-windows": (
        "ministral",
        {"sliding_window": 13, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]},
    ),
    "late-windows-yarn": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 3, "rope_parameters": _YARN},
    ),
    "granite": ("granite", _MULTIPLIERS | {"tie_word_embeddings": True, "mlp_bias": True}),
    "phi3": ("phi3", {"pad_token_id": 0, "eos_token_id": 1, "sliding_window": 9, "partial_rotary_factor": 0.5}),
    "phi3-longrope": (
        "phi3",
        {
            "pad_token_id": 0,
            "eos_token_id": 1,
            "hidden_size": 48,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 16,
            "rope_parameters": _LONGROPE,
        },
    ),
}
_EXPERTS = {"num_hidden_layers": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
MIXTURES = {
    "mixtral": ("mixtral", {"num_hidden_layers": 3, "num_local_experts": 5, "sliding_window": 9}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_experts": 9, "num_experts_per_tok": 3, "norm_topk_prob": True}),
    "qwen2-moe": (
        "qwen2_moe",
        _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 19, "mlp_only_layers": [1]},
    ),
    "granite-moe": (
        "granitemoe",
        _MULTIPLIERS | {"num_hidden_layers": 3, "tie_word_embeddings": True, "attention_bias": True},
    ),
}


def save_random_model(name, folder, **changes):
    import transformers

    family, keys = (MODELS | LOOK_ALIKES | MIXTURES)[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | keys | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Ones and zeros would hide a norm weight or a bias that is misplaced or left out.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def load_model(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    kind = (
        getattr(transformers, config.architectures[0])
        if hasattr(config, "vision_config")
        else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    for module in model.modules():
        # It is built frozen, and loading forgets that.
        if "Sinusoidal" in type(module).__name__:
            module.requires_grad_(False)
    assert not any(report.values()), report
    return model


def split_documents(tokens, labels, end_id):
    """Each document of each sequence, as a batch of its own."""
    for own_tokens, own_labels in zip(tokens, labels, strict=True):
        cuts = [position + 1 for position, token in enumerate(own_tokens[:-1].tolist()) if token == end_id]
        yield from zip(own_tokens[None].tensor_split(cuts, 1), own_labels[None].tensor_split(cuts, 1), strict=True)


def logits_of(model, tokens):
    return model(input_ids=tokens, use_cache=False).logits if hasattr(model, "config") else model(tokens)


def summed_loss(model, tokens, labels, end_id=None):
    """With `end_id`, the model sees each document alone."""
    if end_id is not None:
        return sum(summed_loss(model, *document) for document in split_documents(tokens, labels, end_id))
    return torch.nn.functional.cross_entropy(logits_of(model, tokens).flatten(0, 1), labels.flatten(), reduction="sum")


@dataclass
class Expected:
    losses: list
    grad_norms: list
    grads: dict
    """Of the first step, after any clipping."""
    weights: dict


def train_reference(folder, steps, lrs, clip, betas, eps, weight_decay, end_id=None, balancer=None):
    """`steps` holds, for each step, a list of (tokens, labels). A module may stand in place of the folder."""
    model = folder if isinstance(folder, torch.nn.Module) else load_model(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=eps, foreach=False)
    expected = Expected([], [], {}, {})
    for parts, lr in zip(steps, lrs, strict=True):
        optimizer.zero_grad()
        counted = sum((labels != -100).sum() for _, labels in parts)
        loss = auxiliary = 0
        for tokens, labels in parts:
            loss = loss + summed_loss(model, tokens, labels, end_id)
            auxiliary = auxiliary + (balancer.summed_loss(labels) if balancer else 0)
        loss = loss / counted
        (loss + auxiliary / counted).backward()
        expected.losses.append(loss.item())
        expected.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf).item())
        expected.grads = expected.grads or {
            name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()
        }
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        if balancer:
            balancer.end_step(counted)
    expected.weights = {name: p.detach() for name, p in model.named_parameters()}
    return expected


def batches(data, tokenizer, seq_len, size, steps):
    samples = Samples(open_corpus(str(data), lambda: load_tokenizer(tokenizer), None), seq_len, seed=0)
    rows = torch.from_numpy(samples.read(range(size * steps))).view(steps, size, -1)
    return [[(step[:, :-1], step[:, 1:])] for step in rows]
