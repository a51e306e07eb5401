"""A cluster from a base and the files that refine it."""

from collections.abc import Sequence
from pathlib import Path

from meshwright.cluster.file import check_cluster, load_cluster
from meshwright.cluster.hardware import Cluster, node_size
from meshwright.cluster.importers.nccl_log import parse_nccl_log
from meshwright.cluster.importers.nccl_tiers import apply_benchmark
from meshwright.cluster.importers.nvidia_smi import apply_topology, parse_topology
from meshwright.cluster.importers.slurm import apply_fabric, parse_slurm_topology
from meshwright.config.files import read_text


def build_cluster(
    base: str, topo: Path | None, slurm_topology: Path | None, nccl_tests: Sequence[Path]
) -> tuple[Cluster, list[str]]:
    """The cluster, and lines that say what came from where. Shapes go first, so that speeds land on the right tier."""
    cluster = load_cluster(base)
    gpus = node_size(cluster)
    lines = [f"{base}: the device, {cluster.device.name}, and every figure that no other file gives"]

    def accept(origin: object, result: tuple[Cluster, list[str]]) -> Cluster:
        check_cluster(result[0], f"With {origin} applied to {base}")
        lines.extend([f"{origin}:", *(f"  {note}" for note in result[1])])
        return result[0]

    if topo:
        topology = parse_topology(read_text(topo), str(topo))
        cluster, gpus = accept(topo, apply_topology(cluster, topology)), topology.gpus
    if slurm_topology:
        fabric = parse_slurm_topology(read_text(slurm_topology), str(slurm_topology))
        cluster = accept(slurm_topology, apply_fabric(cluster, fabric, gpus))
    runs = []
    for path in nccl_tests:
        usable, passed_over = parse_nccl_log(read_text(path), str(path))
        runs += usable
        lines += passed_over
    # A wider run is read against the tiers below it, and an all-gather needs fewer assumptions than an all-reduce.
    # Of runs that are otherwise alike, the one that reaches the largest size says most.
    for run in sorted(
        runs, key=lambda run: (run.hosts != 1, run.ranks, not run.all_reduce, max(row.size for row in run.rows))
    ):
        cluster = accept(run.origin, apply_benchmark(cluster, run, gpus))
    if len(runs) > 1:
        lines.append("Where two runs give the same figure of a tier, the one listed later above stands.")
    return cluster, lines
