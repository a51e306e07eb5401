"""Renumbering another launcher's ranks by where they are, before they form a world. Every attempt does it anew."""

import json
from collections import Counter
from dataclasses import asdict, replace

import torch.distributed as dist

from meshwright.launch.attempt import wait_for
from meshwright.launch.seat import Seat
from meshwright.launch.survey import cluster_in_use, find_islands, locate, survey_hardware
from meshwright.planner.placement import Location, nearest_first
from meshwright.spec.cluster import Cluster, Device, DeviceType, Tier


def find_places(
    store: dist.Store, seat: Seat, device_type: DeviceType, described: Cluster | None
) -> tuple[Seat, Cluster, list[int]]:
    """This rank's new seat, the cluster that all plan for and, on rank 0, the launcher's ranks in their new order."""
    islands = find_islands(device_type, described)
    store.set(f"location/{seat.rank}", json.dumps(locate(seat.local_rank, islands, described)))
    order: list[int] = []
    if seat.rank == 0:
        answers = (json.loads(wait_for(store, f"location/{rank}")) for rank in range(seat.world_size))
        locations = [Location(tuple(switches), node, island) for switches, node, island in answers]
        order, on_node = nearest_first(locations), Counter(location.node for location in locations)
        cluster = cluster_in_use(described, survey_hardware(device_type, max(on_node.values()), islands), locations)
        store.set("cluster", json.dumps(asdict(replace(cluster, switches={}))))
        for place, rank in enumerate(order):
            store.set(f"place/{rank}", json.dumps([place, on_node[locations[rank].node]]))
    place, local_ranks = json.loads(wait_for(store, f"place/{seat.rank}"))
    fields = json.loads(store.get("cluster"))
    tiers = tuple(Tier(**tier) for tier in fields["tiers"])
    cluster = Cluster(fields["name"], Device(**fields["device"]), tiers, fields["devices"])
    if described:
        cluster = replace(cluster, islands=described.islands, switches=described.switches)
    return seat._replace(rank=place, local_ranks=local_ranks), cluster, order
