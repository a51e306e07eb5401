"""How many layers' activations a pipeline rank holds at once."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from meshwright.spec.layout import Layout
from meshwright.spec.schedule import forwards_ahead

# Forward passes run less than two rounds ahead, so more rounds of one size only repeat what these have shown.
_ROUNDS_IN_VIEW = 3


class Held(NamedTuple):
    """The most layers' worth, over all micro-batches."""

    at_last_stage: int
    """When a backward pass of the rank's last stage begins."""
    most: int
    after_first_stage: int
    """When a backward pass of its first stage ends."""


def held_layers(layers: tuple[int, ...], layout: Layout, micro_batches: int, pp_index: int) -> Held:
    """`layers` are those of each of the rank's stages."""
    ahead = forwards_ahead(layout.schedule, layout.pp, layout.virtual_stages, micro_batches, pp_index)
    if len(layers) == 1:
        most = min(ahead + 1, micro_batches) * layers[0]
        return Held(most, most, most - layers[0])
    count = max(1, micro_batches // layout.pp)
    size, larger = divmod(micro_batches, count)
    rounds = (size + 1,) * min(larger, _ROUNDS_IN_VIEW) + (size,) * min(count - larger, _ROUNDS_IN_VIEW)
    return _held_interleaved(layers, rounds, ahead)


@lru_cache(maxsize=8192)
def _held_interleaved(layers: tuple[int, ...], rounds: tuple[int, ...], ahead: int) -> Held:
    """`rounds` are the micro-batches in each round, as in `pass_order`."""
    made = list(accumulate(count for size in rounds for count in layers for _ in range(size)))
    most, done, freed = [0] * len(layers), 0, 0
    for size in rounds:
        for stage, count in reversed(list(enumerate(layers))):
            for _ in range(size):
                most[stage] = max(most[stage], made[min(ahead + done, len(made) - 1)] - freed)
                done, freed = done + 1, freed + count
    return Held(most[-1], max(most), most[0] - layers[0])


@lru_cache(maxsize=1024)
def heavy_ranks(layers: tuple[int, ...], pp: int) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """The ranks that can be the heaviest, each with its stages' layers.

    A rank holds no more micro-batches than the one before it, so it takes a larger stage or a table to outweigh it.
    """
    own = [layers[index::pp] for index in range(pp)]
    return tuple(
        (index, stages)
        for index, stages in enumerate(own)
        if index in (0, pp - 1) or any(mine > theirs for mine, theirs in zip(stages, own[index - 1], strict=True))
    )
