"""The preset deepseek-v3 for `plan`: what the trial and the trace would find, from its sizes alone.

Finding it for real takes transformers, minutes and gigabytes. A test holds the two together on a small model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from meshwright.errors import InputError
from meshwright.models.config_keys import ConfigKeys
from meshwright.models.presets import PRESETS
from meshwright.models.wrapped.anatomy import Anatomy, LayerKind, Member, Origin, SparseKind, Split, Trace, Vocabulary
from meshwright.models.wrapped.spec import Wrapped
from meshwright.spec.block import AttentionCost, ExpertsCost, LinearCost
from meshwright.spec.tuning import Adapter

SIZES = tuple(key for key, value in PRESETS["deepseek-v3"].items() if type(value) is int)
"""The keys that may differ from the preset's."""
_FP32 = 4
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("q_b_proj", "kv_b_proj", "gate_proj", "up_proj"), "colwise"),
    **dict.fromkeys(("o_proj", "down_proj"), "rowwise"),
}


@dataclass(frozen=True, kw_only=True)
class DeepseekSketch(Wrapped):
    attention: AttentionCost
    split_sizes: tuple[int, ...]

    __hash__ = Wrapped.__hash__

    def tensor_fault(self, tp: int) -> str | None:
        return next((f"{tp} does not divide {size} heads or channels" for size in self.split_sizes if size % tp), None)

    def length_fault(self, seq_len: int) -> None:
        return None

    def plain_linears(self, layer: int) -> tuple[Adapter, ...]:
        return tuple(Adapter(name, (f"{name}.weight",)) for name in self.anatomy.layers[layer].linears)

    @lru_cache(maxsize=16)  # noqa: B019
    def trace(self, layer: int, seq_len: int, item_bytes: int) -> Trace:
        kind, (heads, _, head_dim, *_) = self.anatomy.layers[layer], self.attention
        shapes, experts = {m.name: m.shape for m in kind.members}, kind.sparse.cost.total if kind.sparse else 0
        linears = tuple((name, shapes[f"{name}.weight"][1], shapes[f"{name}.weight"][0]) for name in kind.linears)
        normed = sum(member.shape[0] for member in kind.members if len(member.shape) == 1)
        values, width, keys = linears[4][1], linears[-1][1], heads * head_dim
        # A norm keeps its input in fp32 and two products. Below fp32, the layer's and the router's inputs are copies.
        whole = normed * (_FP32 + 2 * item_bytes) + 14 * experts
        whole += (item_bytes < _FP32) * self.hidden * (item_bytes + _FP32 * bool(experts))
        split = (4 * keys + values + 4 * width) * item_bytes + heads * _FP32
        moved = 10 * normed + 5 * self.hidden * bool(experts), 12 * keys + 5 * width
        largest = _FP32 * self.hidden, max(2 * keys, width) * item_bytes
        attention, router = ((self.attention, True),), (experts * self.hidden, 0)
        return Trace(linears, attention, router, moved, 69 if experts else 48, (whole, split), largest, True)


def sketch_deepseek(config: Mapping[str, Any], name: str) -> DeepseekSketch:
    keys = ConfigKeys(config, name)
    size = {key: keys.size(key, least=key != "first_k_dense_replace") for key in SIZES}
    hidden, heads, vocab = size["hidden_size"], size["num_attention_heads"], size["vocab_size"]
    q_rank, kv_rank, rotated = size["q_lora_rank"], size["kv_lora_rank"], size["qk_rope_head_dim"]
    plain, value, width = size["qk_nope_head_dim"], size["v_head_dim"], size["moe_intermediate_size"]
    count, layers = size["n_routed_experts"], size["num_hidden_layers"]
    if count % size["n_group"] or size["num_experts_per_tok"] > count:
        raise InputError(f"{name}: n_routed_experts must be a multiple of n_group, and num_experts_per_tok or more.")

    def layer(mlp: str, mlp_width: int, others: dict[str, tuple[int, ...]], sparse: SparseKind | None) -> LayerKind:
        matrices = {
            "self_attn.q_a_proj": (q_rank, hidden),
            "self_attn.q_b_proj": (heads * (plain + rotated), q_rank),
            "self_attn.kv_a_proj_with_mqa": (kv_rank + rotated, hidden),
            "self_attn.kv_b_proj": (heads * (plain + value), kv_rank),
            "self_attn.o_proj": (hidden, heads * value),
            f"{mlp}.gate_proj": (mlp_width, hidden),
            f"{mlp}.up_proj": (mlp_width, hidden),
            f"{mlp}.down_proj": (hidden, mlp_width),
        }
        norms = {"self_attn.q_a_": q_rank, "self_attn.kv_a_": kv_rank, "input_": hidden, "post_attention_": hidden}
        shapes = {f"{each}.weight": shape for each, shape in matrices.items()} | others
        shapes |= {f"{each}layernorm.weight": (length,) for each, length in norms.items()}
        splits = tuple((each, _SPLITS[leaf]) for each in matrices if (leaf := each.rpartition(".")[2]) in _SPLITS)
        return LayerKind("", _members(shapes), tuple(matrices), splits, (None,), 0, sparse)

    stacks = {"mlp.experts.gate_up_proj": (count, 2 * width, hidden), "mlp.experts.down_proj": (count, hidden, width)}
    up, down = (LinearCost(inputs, outputs, weights=(name,)) for name, (_, outputs, inputs) in stacks.items())
    cost = ExpertsCost(count, size["num_experts_per_tok"], up, down)
    experts = SparseKind("mlp.experts", tuple(stacks), cost, "mlp.gate", 2, True, "mlp.gate.e_score_correction_bias")
    shared = "mlp.shared_experts", size["n_shared_experts"] * width
    sparse = layer(*shared, {**stacks, "mlp.gate.weight": (count, hidden)}, experts)
    dense, embedding, output = (
        layer("mlp", size["intermediate_size"], {}, None),
        "model.embed_tokens.weight",
        "lm_head.weight",
    )
    anatomy = Anatomy(
        prefixes=tuple(f"model.layers.{number}." for number in range(layers)),
        layers=tuple(dense if number < size["first_k_dense_replace"] else sparse for number in range(layers)),
        embedding=_members({embedding: (vocab, hidden)}),
        head=_members({"model.norm.weight": (hidden,), output: (vocab, hidden)}),
        vocabulary=Vocabulary(embedding, output, None, 1.0, None),
        aliases=(),
        buffers=(),
        fp32_stream=False,
    )
    attention = AttentionCost(heads, heads, max(plain + rotated, value))
    origin = Origin(name, repr(size))
    return DeepseekSketch(
        origin,
        anatomy,
        layers,
        hidden,
        vocab,
        size["max_position_embeddings"],
        attention=attention,
        split_sizes=(heads, size["intermediate_size"], shared[1]),
    )


def _members(shapes: Mapping[str, tuple[int, ...]]) -> tuple[Member, ...]:
    return tuple(Member(name, shape, "adamw") for name, shape in shapes.items())
