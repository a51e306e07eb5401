"""What can be known of a job on a login node, before it waits in a queue. It needs no GPU, corpus or download."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from meshwright.cluster.file import load_cluster
from meshwright.cluster.hardware import Cluster, node_size
from meshwright.cluster.presets import CLUSTERS
from meshwright.config.data_sources import names_files, sources_of
from meshwright.config.files import is_hub_data, is_hub_name
from meshwright.config.settings import ModelSettings, RunConfig
from meshwright.config.units import MEMORY
from meshwright.data.read.formats import find_files, format_of
from meshwright.data.tokenize.loading import UnreadTokenizer, load_tokenizer
from meshwright.errors import InputError
from meshwright.launch.container import Container
from meshwright.models.tuning import tuned
from meshwright.notices import tell
from meshwright.planner.request import usual_precision
from meshwright.runlog.dashboards.sink import check_sinks
from meshwright.runlog.folder import RunFolder
from meshwright.spec.layout import check_device_count, devices_named
from meshwright.spec.model import ModelSpec
from meshwright.storage import files
from meshwright.storage.objects import is_url
from meshwright.trainer.job import check_data_is_named, check_settings_have_effect, plan_job, run_dir_of
from meshwright.trainer.job_data import find_tokenizer
from meshwright.trainer.job_model import open_job_model
from meshwright.trainer.memory_tier import uses_memory_tier
from meshwright.trainer.past import Saved, find_past
from meshwright.trainer.user_callbacks import find_callbacks

_USUAL_GPUS = 8
_H100 = CLUSTERS["dgx-h100"]
# Stands in for machines that nobody has described, so that only what is wrong on any machine is refused.
_ANY_CLUSTER = replace(_H100, device=replace(_H100.device, memory_bytes=int(MEMORY.most)))


def check_before_queueing(
    config: RunConfig, nodes: int, ranks_per_node: int | None, container: Container | None, has_other_python: bool
) -> tuple[int, bool, bool]:
    """Returns the ranks of a node, whether each has a GPU, and whether the job may keep checkpoints in memory."""
    if config.run.max_restarts is not None:
        raise InputError("run.max_restarts has no effect under Slurm. Leave it out, and give --max-restarts.")
    if config.checkpoint.every == "never":
        raise InputError("With checkpoint.every=never a requeued job would begin again. Leave that setting out.")
    cluster = config.run.cluster
    described = load_cluster(_from_here("run.cluster", cluster, container) or cluster) if cluster else None
    if described and config.run.device not in ("auto", described.device.type):
        raise InputError(
            f"run.device={config.run.device}, and run.cluster={described.name} describes {described.device.type} "
            "devices. Leave one of them out."
        )
    has_gpus = (described.device.type if described else config.run.device) != "cpu"
    ranks_per_node = ranks_per_node or _usual_ranks_per_node(config, described, nodes, has_gpus)
    check_device_count(config.layout, nodes * ranks_per_node)
    check_settings_have_effect(config)

    saved, keeps_memory = _find_saved(config, container), config.checkpoint.memory is True
    if model := _open_model(config.model, saved, container, has_other_python):
        precision = config.train.precision or usual_precision("cuda" if has_gpus else "cpu")
        model = tuned(model, config)
        _, prediction, cautions = plan_job(config, model, precision, described or _ANY_CLUSTER, nodes * ranks_per_node)
        keeps_memory = uses_memory_tier(config, model, prediction)
        if described:
            tell(f"Planned for {described.name}: {prediction.layout}.")
            for caution in cautions:
                tell(f"warning: {caution.message}")
        elif has_gpus:
            tell("Whether the model fits these GPUs was not checked. For that, set run.cluster.")
    _check_data(config, saved, container)
    for check in (check_sinks, find_callbacks):
        with _importing(has_other_python):
            check(config.run)
    return ranks_per_node, has_gpus, keeps_memory


def _usual_ranks_per_node(config: RunConfig, described: Cluster | None, nodes: int, has_gpus: bool) -> int:
    named = -(-devices_named(config.layout) // nodes)
    if not has_gpus:
        return named
    in_a_node = (node_size(described) or described.devices if described else None) or _USUAL_GPUS
    # As for `plan`, a layout that sets dp says how many devices it wants.
    return min(named, in_a_node) if config.layout.dp else in_a_node


def _from_here(key: str, name: str, container: Container | None) -> str | None:
    """What a setting's value is called on this machine. None for a path that only the container may have."""
    if container is None or not name.startswith(("/", "~", "../")):
        return name
    if path := container.on_host(name):
        return path
    tell(f"warning: {key}: {name} is under no mount. The job fails unless the image has it or the site mounts it.")
    return name if names_files(name) else None


@contextmanager
def _importing(has_other_python: bool) -> Iterator[None]:
    """For a check that imports packages: the job's Python may have some that this one lacks."""
    try:
        yield
    except InputError as error:
        if not has_other_python:
            raise
        tell(f"warning: This fails here, and the job does too unless its Python has what this one lacks: {error}")


def _find_saved(config: RunConfig, container: Container | None) -> Saved | None:
    run_dir, parent = str(run_dir_of(config)), config.run.branch_from
    folder = RunFolder(files.place(_from_here("run.dir", run_dir, container) or run_dir))
    folder.check_usable()
    if parent:
        config = config.replace(run={"branch_from": _from_here("run.branch_from", parent, container) or parent})
    with ExitStack() as pins:
        path, _ = find_past(config, folder, pins)
        return Saved.read(files.place(path)) if path else None


def _open_model(
    settings: ModelSettings, saved: Saved | None, container: Container | None, has_other_python: bool
) -> ModelSpec | None:
    """None if it cannot be had here."""
    name, unchecked = settings.source, "the model, its layout and whether it fits were not checked"
    if name and not (saved and saved.stands_in_for(name, "model", "source", is_complete=True)):
        source = _cached_folder(name) if is_hub_name(name) else _from_here("model.source", name, container)
        if source is None:
            is_on_hub = f" It is taken for a hub name. For those checks, run `hf download {name} config.json` first."
            tell(f"warning: model.source={name} is not on this machine, so {unchecked}.{is_on_hub * is_hub_name(name)}")
            return None
        settings = settings.model_copy(update={"source": source})
    try:
        return open_job_model(settings, saved)[1].spec
    except InputError as error:
        # A module of the user's, and a package that the message asks for, may be there for the job's Python alone.
        if not (has_other_python and (settings.factory or "pip install" in str(error))):
            raise
        tell(f"warning: This Python cannot open {settings.name}, so {unchecked}: {error}")
        return None


def _cached_folder(hub_name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(hub_name, "config.json")
    except ValueError as error:
        raise InputError(f"model.source={hub_name} is neither a folder nor a hub name: {error}") from error
    return str(Path(path).parent) if isinstance(path, str) else None


def _check_data(config: RunConfig, saved: Saved | None, container: Container | None) -> None:
    check_data_is_named(config)
    for key, setting in (("data.train", config.data.train), ("data.validation", config.data.validation)):
        for source in sources_of(setting or ()):
            if is_url(source.path):
                find_files(source.path)
            elif is_hub_data(source.path):
                tell(f"{key}: {source.path} was not checked. The job downloads it.")
            elif path := _from_here(key, source.path, container):
                _check_exists(key, path)
    if place := find_tokenizer(config.data.tokenizer, saved)[1]:
        if is_hub_name(place):
            tell(f"data.tokenizer: {place} is taken for a hub name, and was not checked. The job downloads it.")
        elif path := _from_here("data.tokenizer", place, container if place == config.data.tokenizer else None):
            tokenizer = load_tokenizer(path)
            if isinstance(tokenizer, UnreadTokenizer):
                tell(f"warning: The job fails if it has text to tokenize, and finds the same: {tokenizer.problem}")


def _check_exists(key: str, source: str) -> None:
    if names_files(source):
        # It refuses a format that is never read.
        format_of(Path(source))
        return
    if os.path.isdir(Path(source).expanduser().parent):  # noqa: PTH112
        raise InputError(f"{key}: {source} does not exist and matches no files.")
    tell(f"warning: {key}: {source} cannot be found from here. The job fails unless its nodes have it.")
