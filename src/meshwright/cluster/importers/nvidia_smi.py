"""The matrix that `nvidia-smi topo -m` prints: which GPUs of a node NVLink joins."""

import math
import re
from dataclasses import dataclass, replace
from itertools import takewhile

from meshwright.cluster.hardware import (
    FASTEST_PCIE,
    NODE_TIER,
    Cluster,
    Tier,
    node_size,
    slowed_beyond,
    split_at_network,
)
from meshwright.cluster.importers.lines import numbered_lines
from meshwright.config.units import BANDWIDTH, TIME, rounded
from meshwright.errors import InputError

_GPU = re.compile(r"GPU\d+")
_NVLINK = re.compile(r"NV([1-9]\d?)")
_PCIE = ("PIX", "PXB", "PHB", "NODE", "SYS", "SOC")  # SOC is what older drivers call SYS.
_MOST_GPUS = 128
_MOST_LINKS = 18
_ACHIEVED_SHARE = 0.8
_NVLINK_LATENCY_S, _PCIE_LATENCY_S, _PCIE_BANDWIDTH = 2e-6, 6e-6, 10e9
_WHAT_WORKS = "Give the whole output of `nvidia-smi topo -m` on one node."


@dataclass(frozen=True)
class Topology:
    gpus: int
    islands: tuple[tuple[int, ...], ...]
    """The GPUs that NVLink joins, directly or through others. Each is in one island, alone if it has no NVLink."""
    links: int
    """The NVLinks of the GPU that has fewest, among those that have any."""


def parse_topology(text: str, origin: str) -> Topology:
    matrix = _read_matrix(text, origin)
    islands: list[set[int]] = []
    for gpu, row in enumerate(matrix):
        joined = {gpu} | {other for other, links in enumerate(row) if links}
        touched = [island for island in islands if island & joined]
        islands = [island for island in islands if island not in touched] + [joined.union(*touched)]
    # Through an NVSwitch every pair shows the same links, all of the GPU's. Direct links add up.
    links = min((sum(row) if sum(row) <= _MOST_LINKS else max(row) for row in matrix if any(row)), default=0)
    return Topology(len(matrix), tuple(sorted(tuple(sorted(island)) for island in islands)), links)


def _read_matrix(text: str, origin: str) -> list[list[int]]:
    """The NVLinks between each pair of GPUs."""
    names: list[str] = []
    matrix: list[list[int]] = []
    for place, line in numbered_lines(text, origin):
        label, *cells = words = line.upper().split()
        if not _GPU.fullmatch(label) or cells[:1] == [":"]:
            continue
        if not names:
            names = list(takewhile(_GPU.fullmatch, words))
            if "X" in cells or names != [f"GPU{gpu}" for gpu in range(min(len(names), _MOST_GPUS))]:
                raise InputError(f"{place}: expected the header GPU0 GPU1 ..., of {_MOST_GPUS} at most. {_WHAT_WORKS}")
        elif len(matrix) == len(names):
            raise InputError(f"{place}: the matrix is complete, and another row follows. {_WHAT_WORKS}")
        elif label != names[len(matrix)] or len(cells) < len(names):
            raise InputError(f"{place}: expected the row of GPU{len(matrix)}, with {len(names)} links. {_WHAT_WORKS}")
        else:
            matrix.append([_links(cells[other], other == len(matrix), place) for other in range(len(names))])
            if any(row[len(matrix) - 1] != links for row, links in zip(matrix, matrix[-1], strict=False)):
                raise InputError(f"{place}: the row of {label} disagrees with its column. {_WHAT_WORKS}")
    if not names:
        raise InputError(f"{origin} has no header GPU0 GPU1 ... {_WHAT_WORKS}")
    if len(matrix) < len(names):
        raise InputError(f"{origin} names {len(names)} GPUs and has rows for {len(matrix)}. {_WHAT_WORKS}")
    return matrix


def _links(cell: str, diagonal: bool, place: str) -> int:
    if not diagonal and (nvlink := _NVLINK.fullmatch(cell)):
        return int(nvlink[1])
    if cell not in (("X",) if diagonal else _PCIE):
        expected = "X" if diagonal else f"NV# or one of {', '.join(_PCIE)}"
        raise InputError(f"{place}: found {cell[:20]!r} in place of {expected}. {_WHAT_WORKS}")
    return 0


def apply_topology(cluster: Cluster, topology: Topology) -> tuple[Cluster, list[str]]:
    """`cluster` with nodes like this one, and notes on what was read and what was assumed."""
    gpus, islands = topology.gpus, topology.islands
    inside, network = split_at_network(cluster)
    joined = " and ".join(",".join(map(str, island)) for island in islands if len(island) > 1)
    notes = [f"{gpus} GPU(s) in a node; " + (f"NVLink joins {joined}" if joined else "no NVLink")]
    old_size = node_size(cluster) or gpus
    domain = (inside[-1].size if inside else None) or gpus
    if domain > old_size and topology.links and len(islands) == 1 and domain % gpus == 0:
        notes.append(f"assumed: NVLink goes on beyond the node and joins {domain} GPUs, as in {cluster.name}")
        return cluster, notes

    tiers = []
    island_size = math.gcd(*map(len, islands))
    if len(set(map(len, islands))) > 1:
        notes.append(f"assumed: the islands differ in size, so only groups of {island_size} are sure of NVLink")
    if island_size > 1:
        tiers.append(_nvlink_tier(cluster, island_size, topology.links, notes))
    if island_size < gpus or not tiers:
        tiers.append(_pcie_tier(inside, gpus, notes))

    # The same number of nodes lies under each switch.
    names = [tier.name for tier in tiers]
    for tier in network:
        name = f"beyond-{tier.name}" if tier.name in names else tier.name
        tiers.append(replace(tier, name=name, size=tier.size and math.ceil(tier.size / old_size) * gpus))
    devices = cluster.devices and math.ceil(cluster.devices / old_size) * gpus
    if gpus != old_size and (devices or len(network) > 1):
        notes.append(f"assumed: as many nodes as in {cluster.name}, each with {gpus} GPU(s) in place of {old_size}")
    slowed = slowed_beyond(tiers, len(names) - 1, notes) if gpus > 1 else tuple(tiers)
    partial = islands if joined and len(islands) > 1 else ()
    return replace(cluster, tiers=slowed, devices=devices, islands=partial), notes


def _nvlink_tier(cluster: Cluster, size: int, links: int, notes: list[str]) -> Tier:
    link_rate = 50e9 if re.search(r"\bG?B[123]00\b", cluster.device.name) else 25e9
    first = cluster.tiers[0]
    if 0.4 <= first.bandwidth / (links * link_rate) <= 1:
        notes.append(f"nvlink keeps {BANDWIDTH.format(first.bandwidth)}, which suits {links} links a GPU")
        return replace(first, name="nvlink", size=size)
    tier = Tier("nvlink", size, rounded(_ACHIEVED_SHARE * links * link_rate), _NVLINK_LATENCY_S)
    notes.append(
        f"assumed: nvlink gives {BANDWIDTH.format(tier.bandwidth)} ({_ACHIEVED_SHARE:.0%} of {links} links at "
        f"{BANDWIDTH.format(link_rate)}) and {TIME.format(tier.latency_s)}"
    )
    return tier


def _pcie_tier(inside: list[Tier], gpus: int, notes: list[str]) -> Tier:
    if known := next((tier for tier in inside if tier.name == NODE_TIER and tier.bandwidth < FASTEST_PCIE), None):
        notes.append(f"{NODE_TIER} keeps {BANDWIDTH.format(known.bandwidth)}, which suits PCIe")
        return replace(known, size=gpus)
    notes.append(
        f"assumed: {NODE_TIER} gives {BANDWIDTH.format(_PCIE_BANDWIDTH)} and {TIME.format(_PCIE_LATENCY_S)} over PCIe. "
        "That varies severalfold between machines: measure it with nccl-tests"
    )
    return Tier(NODE_TIER, gpus, _PCIE_BANDWIDTH, _PCIE_LATENCY_S)
