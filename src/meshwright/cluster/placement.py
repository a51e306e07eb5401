"""From where the ranks really are to their places in the mesh, and to the tiers that join them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from meshwright.cluster.hardware import LARGEST_NODE, Cluster, Tier
from meshwright.errors import InputError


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


def as_occupied(cluster: Cluster, locations: Sequence[Location]) -> Cluster:
    """The cluster as this job sees it, which may fill only part of each node, and of each switch."""
    per_node, first = domain_size([location.node for location in locations]), cluster.tiers[0]
    if per_node == len(locations):
        return cluster
    if first.size is None and first.name in ("nvlink", "node") and (cluster.devices or math.inf) <= LARGEST_NODE:
        raise InputError(
            f"The cluster {cluster.name} describes one node, and this job spans several. Add a tier for the network."
        )
    node = next((t.size for t in cluster.tiers if t.size and per_node <= t.size <= LARGEST_NODE), per_node)
    depths = list(range(1, min(len(location.switches) for location in locations) + 1))
    tiers: list[Tier] = []
    for tier in cluster.tiers:
        size = tier.size and (tier.size * per_node // node if tier.size >= node else math.gcd(tier.size, per_node))
        if size and size > per_node and depths:
            # The nearest tier beyond the node is the nearest switch's, and so on.
            depth = depths.pop()
            size = min(size, domain_size([location.switches[:depth] for location in locations]))
        if size is None or size > ((tiers[-1].size or 1) if tiers else 1):
            tiers.append(replace(tier, size=size))
    return replace(cluster, tiers=tuple(tiers))
