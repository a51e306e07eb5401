"""What a run of nccl-tests says about the tier that its ranks span."""

import math
import re
from dataclasses import replace
from statistics import median

from meshwright.cluster.hardware import FASTEST_PCIE, Cluster, Tier, node_size, slowed_beyond, split_at_network
from meshwright.cluster.importers.nccl_tests import LARGE_BYTES, SMALL_BYTES, Benchmark, Row
from meshwright.config.units import BANDWIDTH, TIME, rounded
from meshwright.errors import InputError

# For cards whose NVSwitch can reduce: about the most that a ring gets, which is 80% of NVLink's rate.
_RING_CEILING = {r"\bH800\b": 160e9, r"\b(G?H200|H100|H20)\b": 360e9, r"\bG?B[123]00\b": 720e9}


def apply_benchmark(cluster: Cluster, run: Benchmark, gpus_per_node: int | None = None) -> tuple[Cluster, list[str]]:
    """`cluster` with one tier's bandwidth and latency measured, and notes on what was read and what was assumed."""
    small = [row.time_s for row in run.rows if row.size <= SMALL_BYTES]
    large = [row for row in run.rows if row.size >= LARGE_BYTES]
    gpus = gpus_per_node or node_size(cluster)
    inside, _ = split_at_network(cluster)
    index = _spanned_tier(cluster, run, gpus)
    tier, notes = cluster.tiers[index], list(run.notes)
    model = re.search(r"[a-z]*\d+", cluster.device.name, re.IGNORECASE)
    if run.card and not re.search(rf"\b{model[0] if model else re.escape(cluster.device.name)}", run.card, re.I):
        notes.append(f"warning: this ran on {run.card}, and [device] still describes {cluster.device.name}")
    if run.hosts is None:
        notes.append("assumed: the ranks fill whole nodes, as not all of them are listed")
    if run.hosts != 1 and tier.size:
        notes.append(f"assumed: the ranks lie in one {tier.name} domain")

    # The ranks whose network links one ring shares. Within a node, every rank has links of its own.
    below = inside[-1] if inside and index >= len(inside) else None
    sharers = 1
    if below and below.size:
        sharers = math.ceil(run.ranks / run.hosts) if run.hosts and below.size == gpus else below.size

    found = []
    if not large:
        notes.append(f"{tier.name} keeps its bandwidth, because no size reaches 128 MiB")
    else:
        best = max(large, key=lambda row: row.bus_bandwidth)
        if below and sharers > 1:
            bandwidth = _network_bandwidth(run, best, tier, below, sharers, gpus, notes)
        else:
            bandwidth = best.bus_bandwidth if index else _without_switch_reduction(run, best, cluster, notes)
        if index > len(inside):
            notes.append(f"assumed: {tier.name} is not oversubscribed, which one ring cannot show")
        if bandwidth is not None:
            tier = replace(tier, bandwidth=rounded(bandwidth))
            found.append(BANDWIDTH.format(tier.bandwidth))
    if not small:
        notes.append(f"{tier.name} keeps its latency, because no size is 8 KiB or less")
    else:
        tier = replace(tier, latency_s=rounded(_hop_latency(run, median(small), below, sharers)))
        found.append(f"{TIME.format(tier.latency_s)} a hop")
    notes.insert(0, f"{run.ranks} ranks span {tier.name}: {' and '.join(found) or 'nothing changes'}")
    tiers = (*cluster.tiers[:index], tier, *cluster.tiers[index + 1 :])
    return replace(cluster, tiers=slowed_beyond(tiers, index, notes) if large else tiers), notes


def _spanned_tier(cluster: Cluster, run: Benchmark, gpus: int | None) -> int:
    if run.hosts == 1 and gpus and run.ranks > gpus:
        raise InputError(
            f"{run.origin} has {run.ranks} ranks on one host, and a node of {cluster.name} has {gpus} GPU(s). "
            "Add --topo FILE from that host."
        )
    reached = max((row.bus_bandwidth for row in run.rows if row.size >= LARGE_BYTES), default=math.inf)
    if run.hosts is None and gpus and run.ranks <= gpus and reached < cluster.tiers[0].bandwidth / 2:
        raise InputError(
            f"{run.origin} has under half of {cluster.tiers[0].name}'s speed, and does not list its {run.ranks} ranks, "
            "which may have been on one host or on several. "
            "Give the whole output, with its Rank lines."
        )
    if gpus is None and run.hosts not in (1, run.ranks):
        raise InputError(
            f"{run.origin} may cross links within nodes and between them, and {cluster.name} has one tier. "
            "Add --topo FILE."
        )
    # A run with one rank on each host reaches as far as one that fills them.
    reach = max(run.ranks, run.hosts * gpus) if run.hosts and run.hosts > 1 and gpus else run.ranks
    return next(index for index, tier in enumerate(cluster.tiers) if tier.size is None or tier.size >= reach)


def _without_switch_reduction(run: Benchmark, best: Row, cluster: Cluster, notes: list[str]) -> float:
    # Cards before their release are called "NVIDIA Graphics Device".
    card = run.card if run.card and re.search(r"\d", run.card) else cluster.device.name
    ceiling = next((rate for pattern, rate in _RING_CEILING.items() if re.search(pattern, card)), math.inf)
    if not run.all_reduce or best.bus_bandwidth <= 1.05 * ceiling:
        return best.bus_bandwidth
    notes.append(
        f"assumed: reduction in the switch inflates the bus bandwidth of {_rate(best.bus_bandwidth)}, and other "
        f"collectives get {_rate(ceiling)}. all_gather_perf measures that"
    )
    return ceiling


def _network_bandwidth(
    run: Benchmark, best: Row, tier: Tier, below: Tier, sharers: int, gpus: int | None, notes: list[str]
) -> float | None:
    """None when the run shows less than is already known."""
    # Between two nodes NCCL reduces inside each, and the data crosses once: half of what busbw counts.
    once = run.all_reduce and run.ranks <= 2 * sharers
    total = best.algorithm_bandwidth if once else best.bus_bandwidth
    notes.append(
        f"assumed: {sharers} GPUs share the {'algorithm' if once else 'bus'} bandwidth of {_rate(total)}"
        + (f", as the data crosses once between two {below.name} domains" if once else "")
    )
    # A rack has more network cards than NCCL has rings, and a fast enough network leaves NVLink as the limit.
    limited_elsewhere = sharers > (gpus or sharers) or best.bus_bandwidth > 1.1 * below.bandwidth > FASTEST_PCIE
    if limited_elsewhere and total / sharers < tier.bandwidth:
        notes.append(
            f"{tier.name} keeps its bandwidth: this run did not fill it, and shows only that it is at least "
            f"{_rate(total / sharers)}"
        )
        return None
    return total / sharers


def _hop_latency(run: Benchmark, time_s: float, below: Tier | None, sharers: int) -> float:
    passes = 2 if run.all_reduce else 1
    if below is None:
        return time_s / (passes * (run.ranks - 1))
    # A small all-reduce climbs a tree of nodes and comes down again. The other collectives go round a ring.
    domains = max(2, math.ceil(run.ranks / sharers))
    far = 2 * math.ceil(math.log2(domains)) if run.all_reduce else domains - 1
    near = 2 * (sharers - 1) if run.all_reduce else run.ranks - domains
    return max((time_s - near * below.latency_s) / far, time_s / (near + far))


def _rate(bandwidth: float) -> str:
    return BANDWIDTH.format(rounded(bandwidth))
