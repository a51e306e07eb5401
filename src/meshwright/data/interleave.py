"""Which source of a mixture stands at a position: computed in whole numbers, never drawn and never stored.

The sources are the leaves of a Huffman tree, and each node shares the positions that reach it between its two sides,
rounding to the nearest. So every run of `sum(weights)` positions has exactly the weights, and at any position a
source is less than 2 samples from its share. Resumed runs depend on every value, so the arithmetic must not change.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


def whole_weights(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the proportions of the weights as they are written: 0.7 and 0.3 give 7 and 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = math.lcm(*(share.denominator for share in shares))
    return [int(share * period) for share in shares]


class _Node(NamedTuple):
    weight: int
    first_source: int
    sides: "tuple[_Node, _Node] | None"

    def share(self, side: "_Node", positions: int) -> int:
        return (2 * positions * side.weight + self.weight) // (2 * self.weight)


class Interleaving:
    def __init__(self, weights: Sequence[int]) -> None:
        nodes = sorted(_Node(weight, source, None) for source, weight in enumerate(weights))
        while len(nodes) > 1:
            light, heavy = heapq.heappop(nodes), heapq.heappop(nodes)
            first_source = min(light.first_source, heavy.first_source)
            heapq.heappush(nodes, _Node(light.weight + heavy.weight, first_source, (light, heavy)))
        self._root = nodes[0]

    def locate(self, position: int) -> tuple[int, int]:
        """The source at `position`, and how many earlier positions it had."""
        node = self._root
        while node.sides:
            light, heavy = node.sides
            before = node.share(light, position)
            node, position = (light, before) if node.share(light, position + 1) > before else (heavy, position - before)
        return node.first_source, position

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source has."""
        counts, pending = {}, [(self._root, positions)]
        while pending:
            node, count = pending.pop()
            if node.sides:
                light, heavy = node.sides
                pending += [(light, node.share(light, count)), (heavy, count - node.share(light, count))]
            else:
                counts[node.first_source] = count
        return [counts[source] for source in sorted(counts)]
