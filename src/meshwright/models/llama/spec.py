"""The decoder's parameters: their Hugging Face names and shapes, and each tensor rank's slice of them."""

import math
from collections.abc import Iterator

from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, Copies, Param, whole_box
from meshwright.spec.partition import head_share, width_share

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
OUTPUT = "lm_head.weight"
VOCAB_ALIGNMENT = 8
"""Tensor cores need rows of logits that are a multiple of 16 bytes."""


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def block_shards(model: ModelSpec, layout: Layout, tp_index: int, block: int) -> list[Param]:
    """The parameters that one block uses. Matrices that are multiplied as one are neighbours."""
    if 1 <= block <= model.layers:
        return list(_layer_shards(model, layout.tp, tp_index, layer_prefix(block - 1)))
    table = Param(
        EMBEDDING if block == 0 or model.tied else OUTPUT,
        (model.vocab, model.hidden),
        Box(width_share(model.vocab, layout.tp, tp_index), range(model.hidden)),
        "tied" if model.tied and layout.pp > 1 else None,
        VOCAB_ALIGNMENT,
    )
    return [table] if block == 0 else [_replicated(FINAL_NORM, model.hidden, layout.tp), table]


def parameter_shapes(model: ModelSpec) -> dict[str, tuple[int, ...]]:
    blocks = range(model.layers + 2)
    return {shard.name: shard.shape for block in blocks for shard in block_shards(model, Layout(), 0, block)}


def parameter_count(model: ModelSpec) -> int:
    return sum(map(math.prod, parameter_shapes(model).values()))


def _replicated(name: str, size: int, tp: int) -> Param:
    return Param(name, (size,), whole_box((size,)), "tp" if tp > 1 else None)


def _layer_shards(model: ModelSpec, tp: int, tp_index: int, prefix: str) -> Iterator[Param]:
    def up(name: str, width: int, share: range, bias: bool, copies: Copies | None = None) -> Iterator[Param]:
        yield Param(f"{prefix}{name}.weight", (width, model.hidden), Box(share, range(model.hidden)), copies)
        if bias:
            yield Param(f"{prefix}{name}.bias", (width,), Box(share, range(1)), copies)

    def down(name: str, width: int, share: range, bias: bool) -> Iterator[Param]:
        yield Param(f"{prefix}{name}.weight", (model.hidden, width), Box(range(model.hidden), share))
        if bias:
            yield _replicated(f"{prefix}{name}.bias", model.hidden, tp)

    def channels(heads: range) -> range:
        return range(heads.start * model.head_dim, heads.stop * model.head_dim)

    heads, kv_heads, kv_holders = head_share(model, tp, tp_index)
    q_width, kv_width = model.heads * model.head_dim, model.kv_heads * model.head_dim
    kv_copies: Copies | None = "kv" if len(kv_holders) > 1 else None
    mlp = width_share(model.mlp_width, tp, tp_index)

    yield _replicated(f"{prefix}input_layernorm.weight", model.hidden, tp)
    yield from up("self_attn.q_proj", q_width, channels(heads), model.qkv_bias)
    yield from up("self_attn.k_proj", kv_width, channels(kv_heads), model.qkv_bias, kv_copies)
    yield from up("self_attn.v_proj", kv_width, channels(kv_heads), model.qkv_bias, kv_copies)
    if model.qk_norm:
        yield _replicated(f"{prefix}self_attn.q_norm.weight", model.head_dim, tp)
        yield _replicated(f"{prefix}self_attn.k_norm.weight", model.head_dim, tp)
    yield from down("self_attn.o_proj", q_width, channels(heads), model.out_bias)
    yield _replicated(f"{prefix}post_attention_layernorm.weight", model.hidden, tp)
    yield from up("mlp.gate_proj", model.mlp_width, mlp, model.mlp_bias)
    yield from up("mlp.up_proj", model.mlp_width, mlp, model.mlp_bias)
    yield from down("mlp.down_proj", model.mlp_width, mlp, model.mlp_bias)
