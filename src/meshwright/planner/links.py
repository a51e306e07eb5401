"""Which links the ranks of a layout talk over, when ranks fill the cluster's domains in order."""

from collections.abc import Collection

from meshwright.spec.cluster import Cluster, Tier
from meshwright.spec.layout import Layout


def slowest_tier(cluster: Cluster, layout: Layout, axes: Collection[str]) -> Tier | None:
    """The farthest tier that some group along `axes` crosses. None when the groups have one rank each."""
    spread = [axis for axis in axes if layout.degree(axis) > 1]
    if not spread:
        return None
    # Every group lies within one aligned block of this many ranks, and the groups of a block interleave.
    block = max(layout.stride(axis) * layout.degree(axis) for axis in spread)
    return next(
        tier for tier in cluster.tiers if not tier.size or layout.devices <= tier.size or tier.size % block == 0
    )
