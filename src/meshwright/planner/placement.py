"""From where the ranks really are to their places in the mesh, and to the tiers that join them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from meshwright.spec.cluster import Cluster, Tier

# A first tier beyond this many devices joins several nodes, as in an NVLink rack.
_LARGEST_NODE = 16


class Location(NamedTuple):
    switches: tuple[str, ...]
    """Farthest first."""
    node: str
    island: int
    """Within the node."""

    @property
    def path(self) -> tuple[object, ...]:
        return (*self.switches, self.node, self.island)


def nearest_first(locations: Sequence[Location]) -> list[int]:
    """The launcher's ranks in the order of the mesh: those that share an island, a node or a switch are neighbours.

    Domains keep the order in which they first appear, so rank 0 stays rank 0, and a good order stays as it is.
    """
    first_rank: dict[tuple[object, ...], int] = {}
    keys = [
        ([first_rank.setdefault(location.path[:depth], rank) for depth in range(1, len(location.path) + 1)], rank)
        for rank, location in enumerate(locations)
    ]
    return [rank for _, rank in sorted(keys)]


def domain_size(domains: Sequence[object]) -> int:
    """The largest aligned block of ranks that is sure to lie within one domain, given each rank's."""
    return math.gcd(*Counter(domains).values())


def as_occupied(cluster: Cluster, ranks_per_node: int, ranks: int) -> Cluster:
    """The cluster as a job sees it that fills only part of each node."""
    sizes = [tier.size for tier in cluster.tiers if tier.size]
    node = next((size for size in sizes if ranks_per_node <= size <= _LARGEST_NODE), ranks_per_node)
    if ranks == ranks_per_node or node == ranks_per_node or node == cluster.devices:
        return cluster
    tiers: list[Tier] = []
    for tier in cluster.tiers:
        size = tier.size and (
            tier.size * ranks_per_node // node if tier.size >= node else math.gcd(tier.size, ranks_per_node)
        )
        if size is None or size > (tiers[-1].size or 1 if tiers else 1):
            tiers.append(replace(tier, size=size))
    return replace(cluster, tiers=tuple(tiers))
