"""How one rank's shards are packed into flat buckets, and how ZeRO cuts those over dp x cp."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from meshwright.models.llama.spec import block_shards
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, Copies, Param
from meshwright.spec.partition import head_share, stage_blocks

ALIGNMENT = 64
"""Every rank's part of a bucket is a multiple of this many elements."""


@dataclass(frozen=True)
class BucketPlan:
    """Shards with the same `copies`, end to end.

    Every copy of a bucket is therefore packed and cut alike, so that the sum over copies can come last and leave
    them equal bit for bit.
    """

    shards: tuple[Param, ...]
    blocks: frozenset[int]
    """The blocks that use it."""
    parts: int
    """One for each rank of dp x cp."""
    zero: int
    is_first_copy: bool
    """Whether this is the copy that counts in the norm and goes into a checkpoint."""

    @property
    def copies(self) -> Copies | None:
        return self.shards[0].copies

    @property
    def holds_vectors(self) -> bool:
        return self.shards[0].is_vector

    @cached_property
    def offsets(self) -> list[int]:
        return list(accumulate((math.prod(shard.held_shape) for shard in self.shards), initial=0))

    @property
    def part_size(self) -> int:
        return -(-self.offsets[-1] // (self.parts * ALIGNMENT)) * ALIGNMENT

    @property
    def size(self) -> int:
        return self.part_size * self.parts

    def part(self, index: int, count: int = 1) -> slice:
        return slice(index * self.part_size, (index + count) * self.part_size)

    def pieces(self, span: slice) -> Iterator[tuple[Param, Box, int]]:
        """What lies in `span` of the bucket: boxes of parameters, each with its offset from the span's start."""
        for shard, offset in zip(self.shards, self.offsets, strict=False):
            start = max(offset, span.start)
            for box in shard.box.cover(start - offset, min(shard.box.size, span.stop - offset)):
                yield shard, box, start - span.start
                start += box.size


def plan_buckets(model: ModelSpec, layout: Layout, seq_len: int, tp_index: int, pp_index: int) -> list[BucketPlan]:
    """A bucket for each block's matrices, and one for all of the rank's vectors, in order of first use."""
    shards: dict[tuple[int | str, Copies | None], dict[str, Param]] = defaultdict(dict)
    blocks: dict[tuple[int | str, Copies | None], set[int]] = defaultdict(set)
    for stage in stage_blocks(model, seq_len, layout.stages)[pp_index :: layout.pp]:
        for block in stage:
            owner = 0 if model.tied and block > model.layers else block
            for shard in block_shards(model, layout, tp_index, block):
                key = ("vectors" if shard.is_vector else owner, shard.copies)
                shards[key][shard.name] = shard
                blocks[key].add(block)

    parts = layout.dp * layout.cp
    copy_index = {None: 0, "tp": tp_index, "tied": pp_index}
    copy_index["kv"] = head_share(model, layout.tp, tp_index).kv_holders.index(tp_index)
    plans = []
    for key, by_name in shards.items():
        members = tuple(by_name.values())
        # Vectors are too small to be worth a collective in every layer, so they stay whole between steps.
        zero = min(layout.zero, 1 if members[0].is_vector else 3) if layout.zero_shards > 1 else 0
        plans.append(BucketPlan(members, frozenset(blocks[key]), parts, zero, copy_index[members[0].copies] == 0))
    return plans
