"""Mixtral, Qwen2-MoE, Qwen3-MoE and Granite-MoE: the keys of their configs, and the names in their files."""

from typing import Any

from meshwright.errors import InputError
from meshwright.models.config_keys import ConfigKeys
from meshwright.models.granite import read_multipliers
from meshwright.models.llama.config import read_decoder, read_windows
from meshwright.models.moe.spec import Sparse
from meshwright.spec.experts import USUAL_WEIGHT


class Mixtral(Sparse):
    def spellings(self) -> dict[str, tuple[str, ...]]:
        gate, down, up = (f"block_sparse_moe.experts.{{}}.w{number}.weight" for number in (1, 2, 3))
        return {self.router: ("block_sparse_moe.gate.weight",), self.gate_up: (gate, up), self.down: (down,)}


class GraniteMoe(Sparse):
    router = "block_sparse_moe.router.weight"
    gate_up = "block_sparse_moe.experts.gate_up_proj"
    down = "block_sparse_moe.experts.down_proj"

    def spellings(self) -> dict[str, tuple[str, ...]]:
        modules = {self.router: "router.layer", self.gate_up: "input_linear", self.down: "output_linear"}
        return {name: (f"block_sparse_moe.{module}.weight",) for name, module in modules.items()}


def read_mixtral(keys: ConfigKeys) -> Mixtral:
    keys.with_defaults(max_position_embeddings=131_072, num_key_value_heads=8, rms_norm_eps=1e-5)
    if not (isinstance(rope := keys.left.get("rope_parameters"), dict) and "rope_theta" in rope):
        keys.with_defaults(rope_theta=1e6)
    shared = read_decoder(keys, "MixtralForCausalLM")
    keys.expect("router_jitter_noise", 0.0)
    keys.require("attention_bias", False)
    experts = _read_experts(keys, 8, 2, "num_local_experts", "num_experts")
    return Mixtral(**shared, **experts, **_one_window(keys, shared), expert_width=shared["mlp_width"])


def read_granite_moe(keys: ConfigKeys) -> GraniteMoe:
    shared = read_decoder(keys.with_defaults(max_position_embeddings=2048), "GraniteMoeForCausalLM")
    bias, experts = keys.flag("attention_bias"), _read_experts(keys, 8, 2, "num_local_experts")
    return GraniteMoe(
        **shared, **experts, **read_multipliers(keys), qkv_bias=bias, out_bias=bias, expert_width=shared["mlp_width"]
    )


def read_qwen2_moe(keys: ConfigKeys) -> Sparse:
    shared = _read_qwen(keys.with_defaults(num_key_value_heads=16), "Qwen2MoeForCausalLM", 1408)
    sliding = keys.size("max_window_layers", 28, least=0)
    if keys.left.get("sliding_window") is not None and not keys.left.get("layer_types"):
        keys.left["layer_types"] = [
            "sliding_attention" if layer % 2 == 0 and layer < sliding else "full_attention"
            for layer in range(shared["layers"])
        ]
    return Sparse(
        **shared,
        **_read_experts(keys, 60, 4, "num_experts"),
        **read_windows(keys, shared["layers"], 0),
        qkv_bias=keys.flag("qkv_bias", True),
        shared_width=keys.size("shared_expert_intermediate_size", 5632),
    )


def read_qwen3_moe(keys: ConfigKeys) -> Sparse:
    shared = _read_qwen(keys.with_defaults(num_key_value_heads=4), "Qwen3MoeForCausalLM", 768)
    bias, experts = keys.flag("attention_bias"), _read_experts(keys, 128, 8, "num_experts", "num_local_experts")
    # The published configs have it, and this family's window is on all layers or on none.
    keys.take("max_window_layers")
    return Sparse(**shared, **experts, **_one_window(keys, shared), qkv_bias=bias, out_bias=bias, qk_norm=True)


def _read_qwen(keys: ConfigKeys, architecture: str, usual_width: int) -> dict[str, Any]:
    shared = read_decoder(keys.with_defaults(max_position_embeddings=32_768, sliding_window=4096), architecture)
    if not keys.flag("use_sliding_window"):
        keys.take("sliding_window")
    dense, step = keys.take("mlp_only_layers", []), keys.size("decoder_sparse_step", 1)
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise InputError(f"{keys.origin}: mlp_only_layers is {dense!r}; it must be a list of the layers' numbers.")
    return shared | {
        "dense_layers": frozenset(layer for layer in range(shared["layers"]) if layer in dense or (layer + 1) % step),
        "expert_width": keys.size("moe_intermediate_size", usual_width),
        "renormalizes": keys.flag("norm_topk_prob"),
    }


def _one_window(keys: ConfigKeys, shared: dict[str, Any]) -> dict[str, Any]:
    """transformers gives all layers of these families the same mask."""
    kind = "full_attention" if keys.left.get("sliding_window") is None else "sliding_attention"
    keys.expect("layer_types", None, [kind] * shared["layers"])
    return read_windows(keys, shared["layers"], 0)


def _read_experts(keys: ConfigKeys, usual_count: int, usual_top_k: int, *count_keys: str) -> dict[str, Any]:
    counts = {key: keys.size(key, least=0) for key in count_keys if keys.left.get(key) is not None}
    if len(set(counts.values())) > 1:
        given = " and ".join(f"{key}={count}" for key, count in counts.items())
        raise InputError(f"{keys.origin}: {given} both count the experts. Make them equal, or remove one.")
    key, count = next(iter(counts.items()), (count_keys[0], usual_count))
    top_k, weight = keys.size("num_experts_per_tok", usual_top_k), keys.take("router_aux_loss_coef", USUAL_WEIGHT)
    if not count:
        keys.beyond.append(f"{keys.origin}: {key}=0 is not hand-tuned")
    elif top_k > count:
        raise InputError(f"{keys.origin}: num_experts_per_tok={top_k} exceeds {key}={count}.")
    # It only makes transformers return the logits. Here moe.balance decides on the loss.
    keys.flag("output_router_logits")
    coefficient = ConfigKeys({"router_aux_loss_coef": weight}, keys.origin)
    loss_weight = 0.0 if weight == 0 else coefficient.number("router_aux_loss_coef")
    return {"expert_count": count, "top_k": top_k, "loss_weight": loss_weight}
