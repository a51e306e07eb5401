"""A cluster for a job that names none: its real shape, with typical speeds. `meshwright probe` measures them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from meshwright.cluster.hardware import Cluster, Device, DeviceType, Tier
from meshwright.cluster.placement import Location, domain_size
from meshwright.cluster.presets import CLUSTERS, DEVICES, datasheet_peak_flops

NOMINAL = "nominal"
_CPU = Device("CPU", "cpu", 0, 50e9, 50e9, 50e9, 25e9, 10e9, 20e-6)
_CPU_NODE, _CPU_NETWORK = Tier("node", None, 1e9, 1e-3), Tier("network", None, 0.1e9, 2e-3)
_PCIE = Tier("pcie", None, 10e9, 10e-6)


class Hardware(NamedTuple):
    """What one rank has."""

    type: DeviceType
    name: str
    memory_bytes: int
    has_nvlink: bool


def nominal_cluster(hardware: Hardware, locations: Sequence[Location]) -> Cluster:
    if hardware.type == "cpu":
        device, island, node, network = _CPU, _CPU_NODE, _CPU_NODE, _CPU_NETWORK
    else:
        name = hardware.name.lower().replace("h800", "h100").replace("gh200", "h200")
        family = next((key for key in DEVICES if re.search(rf"\b{key}\b", name)), "a100")
        preset = next((c for c in CLUSTERS.values() if c.device == DEVICES[family]), CLUSTERS["dgx-a100"])
        device, island, network = DEVICES[family], preset.tiers[0], preset.tiers[-1]
        device = replace(device, peak_flops=max(device.matmul_flops, datasheet_peak_flops(hardware.name) or 0))
        node = _PCIE
    levels = [(island, [location.path for location in locations])] if hardware.has_nvlink else []
    levels.append((node, [location.path[:-1] for location in locations]))
    for depth in range(min(len(location.switches) for location in locations), 0, -1):
        levels.append((replace(network, name=f"switch {depth}"), [location.switches[:depth] for location in locations]))
    levels.append((network, [()] * len(locations)))

    tiers: list[Tier] = []
    for tier, domains in levels:
        if (size := domain_size(domains)) > ((tiers[-1].size or 1) if tiers else 1):
            tiers.append(replace(tier, size=size))
    outermost = replace(tiers.pop() if tiers else node, size=None)
    device = replace(device, name=hardware.name, memory_bytes=hardware.memory_bytes)
    return Cluster(NOMINAL, device, (*tiers, outermost), devices=len(locations))
