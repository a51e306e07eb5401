"""What can be known of a job on a login node, before it waits in a queue. It needs no GPU and reads no corpus."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from meshwright.cluster.file import load_cluster
from meshwright.cluster.hardware import Cluster, node_size
from meshwright.cluster.presets import CLUSTERS
from meshwright.config.data_sources import names_files, sources_of
from meshwright.config.settings import RunConfig
from meshwright.config.units import MEMORY
from meshwright.data.read.formats import format_of
from meshwright.data.tokenize.loading import load_tokenizer
from meshwright.errors import InputError
from meshwright.notices import tell
from meshwright.planner.request import usual_precision
from meshwright.runlog.dashboards.sink import check_sinks
from meshwright.runlog.folder import RunFolder
from meshwright.spec.layout import devices_named
from meshwright.trainer.job import check_data_is_named, plan_job, run_dir_of
from meshwright.trainer.job_data import find_tokenizer
from meshwright.trainer.job_model import open_job_model
from meshwright.trainer.past import Saved, find_past
from meshwright.trainer.user_callbacks import find_callbacks

_USUAL_GPUS = 8
_H100 = CLUSTERS["dgx-h100"]
# Stands in for machines that nobody has described, so that only what is wrong on any machine is refused.
_ANY_CLUSTER = replace(_H100, device=replace(_H100.device, memory_bytes=int(MEMORY.most)))


def check_before_queueing(config: RunConfig, nodes: int, ranks_per_node: int | None) -> tuple[int, bool]:
    """Returns the ranks of a node, and whether each has a GPU."""
    if config.run.max_restarts is not None:
        raise InputError("run.max_restarts has no effect under Slurm. Leave it out, and give --max-restarts.")
    if config.checkpoint.every == "never":
        raise InputError("With checkpoint.every=never a requeued job would begin again. Leave that setting out.")
    described = load_cluster(config.run.cluster) if config.run.cluster else None
    if described and config.run.device not in ("auto", described.device.type):
        raise InputError(
            f"run.device={config.run.device}, and run.cluster={described.name} describes {described.device.type} "
            "devices. Leave one of them out."
        )
    has_gpus = (described.device.type if described else config.run.device) != "cpu"
    ranks_per_node = ranks_per_node or _usual_ranks_per_node(config, described, nodes, has_gpus)

    folder = RunFolder(run_dir_of(config))
    folder.check_usable()
    with ExitStack() as pins:
        path, _ = find_past(config, folder, pins)
        saved = Saved.read(Path(path)) if path else None
    model = open_job_model(config.model, saved)[1].spec
    precision = config.train.precision or usual_precision("cuda" if has_gpus else "cpu")
    _, prediction, cautions = plan_job(config, model, precision, described or _ANY_CLUSTER, nodes * ranks_per_node)
    _check_data(config, saved)
    check_sinks(config.run)
    find_callbacks(config.run)
    if described:
        tell(f"Planned for {described.name}: {prediction.layout}.")
        for caution in cautions:
            tell(f"warning: {caution.message}")
    elif has_gpus:
        tell("Whether the model fits these GPUs was not checked. For that, set run.cluster.")
    return ranks_per_node, has_gpus


def _usual_ranks_per_node(config: RunConfig, described: Cluster | None, nodes: int, has_gpus: bool) -> int:
    named = -(-devices_named(config.layout) // nodes)
    if not has_gpus:
        return named
    in_a_node = (node_size(described) or described.devices if described else None) or _USUAL_GPUS
    # As for `plan`, a layout that sets dp says how many devices it wants.
    return min(named, in_a_node) if config.layout.dp else in_a_node


def _check_data(config: RunConfig, saved: Saved | None) -> None:
    check_data_is_named(config)
    for key, setting in (("train", config.data.train), ("validation", config.data.validation)):
        for source in sources_of(setting or ()):
            _check_exists(f"data.{key}", source.path)
    if place := find_tokenizer(config.data.tokenizer, saved)[1]:
        load_tokenizer(place)


def _check_exists(key: str, source: str) -> None:
    if names_files(source):
        # It refuses a format that is never read.
        format_of(Path(source))
        return
    if os.path.isdir(Path(source).expanduser().parent):  # noqa: PTH112
        raise InputError(f"{key}: {source} does not exist and matches no files.")
    tell(f"warning: {key}: {source} cannot be found from here. The job fails unless its nodes have it.")
