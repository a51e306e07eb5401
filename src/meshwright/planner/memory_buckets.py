"""The sizes of the buckets that `plan_buckets` makes, without listing every parameter."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from meshwright.models.llama.spec import block_shards
from meshwright.spec.buckets import ALIGNMENT
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Copies


class BucketSize(NamedTuple):
    copies: Copies | None
    elements: int
    """With the padding that lets ZeRO cut it evenly."""


class RankBuckets(NamedTuple):
    layer: tuple[BucketSize, ...]
    """Of the matrices of each layer."""
    table: int
    """The elements of the embedding, and equally of the output layer."""
    vectors: tuple[BucketSize, ...]
    """Of all the rank's norms and biases."""


@lru_cache(maxsize=8192)
def rank_buckets(
    model: ModelSpec, gated_mlp: bool, tp: int, tp_index: int, parts: int, layers: int, has_output: bool
) -> RankBuckets:
    """For a rank that holds `layers` layers and is one of `parts` in dp x cp."""

    def padded(elements: int) -> int:
        return elements + -elements % (parts * ALIGNMENT)

    matrices, layer_vectors = _layer_elements(model, gated_mlp, tp, tp_index)
    vectors = Counter({copies: layers * elements for copies, elements in layer_vectors.items()})
    vectors["tp" if tp > 1 else None] += has_output * model.hidden
    return RankBuckets(
        tuple(BucketSize(copies, padded(elements)) for copies, elements in matrices.items()),
        padded(math.prod(block_shards(model, Layout(tp=tp), tp_index, 0)[0].held_shape)),
        tuple(BucketSize(copies, padded(elements)) for copies, elements in vectors.items() if elements),
    )


@lru_cache(maxsize=1024)
def _layer_elements(
    model: ModelSpec, gated_mlp: bool, tp: int, tp_index: int
) -> tuple[Counter[Copies | None], Counter[Copies | None]]:
    """Of one layer's matrices and of its vectors."""
    matrices: Counter[Copies | None] = Counter()
    vectors: Counter[Copies | None] = Counter()
    for shard in block_shards(model, Layout(tp=tp), tp_index, 1):
        if gated_mlp or "gate_proj" not in shard.name:
            (vectors if shard.is_vector else matrices)[shard.copies] += shard.box.size
    return matrices, vectors
