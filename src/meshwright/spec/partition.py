"""Who gets what: heads and widths over tensor ranks, tokens over context ranks, blocks over stages."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from meshwright.spec.model import ModelSpec

LOSS_CHUNK_TOKENS = {"cuda": 8192, "cpu": 512}
"""How many tokens' logits exist at once. Unfused, the CPU holds several fp32 copies of them."""


def even_share(size: int, parts: int, index: int) -> range:
    """Share `index` of `size` items. The first shares are the larger ones, by one item."""
    base, extra = divmod(size, parts)
    start = index * base + min(index, extra)
    return range(start, start + base + (index < extra))


def width_share(size: int, parts: int, index: int) -> range:
    """A share of a matrix dimension, cut at multiples of 8 where it is wide: tensor cores need them."""
    unit = 8 if size >= 256 * parts else 1
    units = even_share(size // unit, parts, index)
    return range(units.start * unit, size if index == parts - 1 else units.stop * unit)


class HeadShare(NamedTuple):
    heads: range
    kv_heads: range
    kv_holders: range
    """The tensor ranks that hold these same KV heads."""


def head_share(model: ModelSpec, tp: int, index: int) -> HeadShare:
    """Whole KV groups while there are enough; beyond that, a copy of one KV head and some of its query heads."""
    group = model.heads // model.kv_heads
    if tp <= model.kv_heads:
        kv_heads = even_share(model.kv_heads, tp, index)
        return HeadShare(range(kv_heads.start * group, kv_heads.stop * group), kv_heads, range(index, index + 1))
    kv_head = next(head for head in range(model.kv_heads) if index in even_share(tp, model.kv_heads, head))
    holders = even_share(tp, model.kv_heads, kv_head)
    heads = even_share(group, len(holders), index - holders.start)
    first = kv_head * group
    return HeadShare(range(first + heads.start, first + heads.stop), range(kv_head, kv_head + 1), holders)


def zigzag_positions(seq_len: int, cp: int, index: int) -> list[int]:
    """An early and a late piece of the sequence, so that every rank has the same work under the causal mask."""
    if cp == 1:
        return list(range(seq_len))
    piece, late = seq_len // (2 * cp), 2 * cp - 1 - index
    return [*range(index * piece, (index + 1) * piece), *range(late * piece, (late + 1) * piece)]


def layer_work(model: ModelSpec, seq_len: int) -> int:
    """Multiply-adds for a token, forward, under the causal mask. The output layer's are its parameters."""
    return model.layer_matmul_parameters + model.heads * model.head_dim * seq_len


@lru_cache(maxsize=256)
def stage_blocks(model: ModelSpec, seq_len: int, stages: int) -> tuple[range, ...]:
    """The blocks of each pipeline stage. Block 0 is the embedding, 1 to L are layers, L+1 is the output layer.

    The slowest stage is as fast as it can be. Where layers do not divide evenly, the later stages get the extra
    ones, because the earlier stages hold more micro-batches' activations.
    """
    layer_cost = layer_work(model, seq_len)
    output_cost = model.output_parameters
    if stages == 1:
        return (range(model.layers + 2),)

    def layers_per_stage(in_last: int) -> list[int]:
        return [len(even_share(model.layers - in_last, stages - 1, s)) for s in reversed(range(stages - 1))] + [in_last]

    def slowest_then_last(in_last: int) -> tuple[int, int]:
        busiest_other = -(-(model.layers - in_last) // (stages - 1))
        last = in_last * layer_cost + output_cost
        return max(busiest_other * layer_cost, last), -in_last

    # Every stage between the first and the last needs a layer.
    counts = layers_per_stage(min(range(model.layers - (stages - 2) + 1), key=slowest_then_last))
    counts[0] += 1
    counts[-1] += 1
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0)))
