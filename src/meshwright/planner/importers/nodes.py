"""Where a cluster's nodes end and its network begins, which tiers do not say outright."""

from collections.abc import Sequence
from dataclasses import replace

from meshwright.spec.cluster import LARGEST_NODE, Cluster, Tier
from meshwright.spec.units import BANDWIDTH

NODE_TIER = "node"
FASTEST_PCIE = 64e9
_GPUS_IN_A_TRAY = 4


def node_size(cluster: Cluster) -> int | None:
    """The size of the tier called "node", or else of the first. None when there is only one tier."""
    size = next((tier.size for tier in cluster.tiers if tier.name == NODE_TIER and tier.size), None)
    if size or (first := cluster.tiers[0].size) is None:
        return size
    # NVLink that joins more GPUs than a node holds is a rack of trays, as in an NVL72.
    return _GPUS_IN_A_TRAY if first > LARGEST_NODE else first


def split_at_network(cluster: Cluster) -> tuple[list[Tier], list[Tier]]:
    """The tiers of NVLink and PCIe, and those of the network. The outermost always counts as network."""
    reach = max(node_size(cluster) or 0, cluster.tiers[0].size or 0)
    count = sum(tier.size is not None and tier.size <= reach for tier in cluster.tiers)
    return list(cluster.tiers[:count]), list(cluster.tiers[count:])


def slowed_beyond(tiers: Sequence[Tier], index: int, notes: list[str]) -> tuple[Tier, ...]:
    """What crosses a farther tier also crosses the one at `index`, so it is no faster."""
    limit, result = tiers[index], list(tiers[: index + 1])
    for tier in tiers[index + 1 :]:
        if tier.bandwidth > limit.bandwidth:
            notes.append(
                f"assumed: {tier.name} is no faster than {limit.name}, so {BANDWIDTH.format(limit.bandwidth)} "
                f"in place of {BANDWIDTH.format(tier.bandwidth)}"
            )
        result.append(replace(tier, bandwidth=min(tier.bandwidth, limit.bandwidth)))
    return tuple(result)
