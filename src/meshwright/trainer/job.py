"""From settings to a job: whatever was left out is filled in, and bad input is refused, before any rank starts."""

import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from meshwright.cluster.hardware import Cluster
from meshwright.cluster.presets import CLUSTERS
from meshwright.config.data_sources import with_paths
from meshwright.config.files import is_hub_name, locate_folder, read_json_object
from meshwright.config.settings import ModelSettings, Precision, RunConfig
from meshwright.data.sample.mixture import Mixture
from meshwright.data.tokenizer import TOKENIZER_FILES, Tokenizer
from meshwright.errors import InputError
from meshwright.models.presets import PRESETS
from meshwright.models.pretrained import WEIGHT_FILES, PretrainedWeights, has_weights, open_pretrained
from meshwright.models.source import ModelSource, open_model_source
from meshwright.ops.device import choose_precision
from meshwright.planner.request import Request, make_request
from meshwright.planner.search import Priced, search
from meshwright.planner.warnings import Caution, warnings_about
from meshwright.runlog.folder import RunFolder
from meshwright.spec.layout import Layout
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Arrangement
from meshwright.trainer.compiling import Compiling, Decide, decide_compiling
from meshwright.trainer.job_data import open_job_data
from meshwright.trainer.validation_plan import check_validation_settings, plan_validation

_HOPELESS = 1.1


@dataclass(frozen=True)
class Job:
    config: RunConfig
    """Resolved: as it is written to run.toml."""
    source: ModelSource
    samples: Mixture
    validation: Mixture | None
    """In one order for every seed. The first `per_epoch` positions hold no sample twice."""
    end_id: int | None
    """The token that ends a document. Never None with data.document_mask."""
    tokenizer: Tokenizer | None
    pretrained: PretrainedWeights | None
    request: Request
    prediction: Priced
    cautions: list[Caution]
    launcher_ranks: Sequence[int]
    """On rank 0: for each rank of the mesh, the number that the launcher gave it."""
    exported_config: dict[str, Any]
    generation_config: dict[str, Any] | None
    allow_data_change: bool
    """It holds for this command alone, so `config` never has it."""
    compiling: Compiling
    arrangement: Arrangement
    """Of the export."""

    @property
    def layout(self) -> Layout:
        return self.prediction.layout

    @property
    def seq_len(self) -> int:
        return self.request.workload.seq_len

    @property
    def mask_at(self) -> int | None:
        """The token after which attention and positions restart, if they do."""
        return self.end_id if self.config.data.document_mask else None

    @property
    def carried(self) -> str | None:
        """The name under which the run's folder keeps what training leaves as it is."""
        tensors = [group.tensors for group in self.arrangement.carried]
        origin = self.config.model.source if self.pretrained else None
        return xxhash.xxh3_64_hexdigest(repr((origin, tensors)).encode()) if tensors else None

    @property
    def run_dir(self) -> Path:
        return run_dir_of(self.config)


def run_dir_of(config: RunConfig) -> Path:
    name = Path(config.model.name).name.removesuffix(".json").replace(":", "-")
    return Path(config.run.dir or f"runs/{name}").expanduser().absolute()


def resolve_job(
    config: RunConfig,
    cluster: Cluster,
    devices: int,
    launcher_ranks: Sequence[int] = (),
    decide: Decide = operator.call,
) -> Job:
    """The cheap checks come first, so that a wrong layout is refused before a download or a tokenization."""
    source = open_model_source(config.model, TOKENIZER_FILES)
    check_data_is_named(config)
    precision = choose_precision(config.train.precision, cluster.device.type)
    compiling = decide_compiling(config.train, source.spec, cluster.device.type, RunFolder(run_dir_of(config)), decide)
    request, prediction, cautions = plan_job(
        config.replace(train=compiling.settings), source.spec, precision, cluster, devices
    )
    seq_len = request.workload.seq_len
    samples, validation, end_id, tokenizer, tokenizer_name = open_job_data(config, source, seq_len)
    if validation:
        plan_validation(config, validation.per_epoch)
    pretrained = _open_weights(config.model, source)
    resolved = config.replace(data={"allow_change": False}).replace(
        model={"source": _anchored(config.model.source), "init": "pretrained" if pretrained else "random"},
        data={
            "train": with_paths(config.data.train or (), _absolute),
            "validation": config.data.validation and with_paths(config.data.validation, _absolute),
            "seq_len": seq_len,
            "tokenizer": _anchored(tokenizer_name),
        },
        train={"precision": precision, **compiling.settings},
        layout=asdict(prediction.layout),
        run={"dir": run_dir_of(config), "device": cluster.device.type, "cluster": _anchored(config.run.cluster)},
    )
    described = _describe_for_export(source, tokenizer if tokenizer_name != config.model.source else None)
    planned = (request, prediction, cautions, launcher_ranks)
    data = (samples, validation, end_id, tokenizer)
    # A hand-tuned family has one spelling for its exports, whichever its source had.
    arrangement = pretrained.arrangement if pretrained and source.is_wrapped else source.spec.arrange()
    return Job(
        resolved, source, *data, pretrained, *planned, *described, config.data.allow_change, compiling, arrangement
    )


def check_data_is_named(config: RunConfig) -> None:
    if config.data.train is None:
        raise InputError("data.train is not set. Give a file, a folder or a glob of text or of token ids.")


def plan_job(
    config: RunConfig, model: ModelSpec, precision: Precision, cluster: Cluster, devices: int
) -> tuple[Request, Priced, list[Caution]]:
    """The part that needs neither the data nor the devices, and so can run before a job is queued."""
    check_validation_settings(config)
    request = make_request(config, model, precision, cluster, devices)
    prediction = search(request, 1)[0]
    cautions = warnings_about(request, prediction)
    # The prediction is good to a few percent. Short of hopeless, the job may try.
    if prediction.memory.total_bytes > _HOPELESS * cluster.device.memory_bytes:
        raise InputError(f"{config.model.name} does not fit at {prediction.layout}. {cautions[0].message}")
    if config.checkpoint.every != "auto" and (config.checkpoint.mtbf or config.checkpoint.cost):
        raise InputError(
            f"checkpoint.mtbf and .cost have no effect with checkpoint.every={config.checkpoint.every}. "
            "Use auto, or leave them out."
        )
    if beyond := [step for step in config.run.profile_steps if step > config.train.steps]:
        raise InputError(f"run.profile_steps has {beyond[0]}, and the run ends at train.steps={config.train.steps}.")
    return request, prediction, cautions


def _describe_for_export(
    source: ModelSource, foreign: Tokenizer | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """config.json and generation_config.json. With a foreign tokenizer, the source's special tokens mean nothing."""
    if foreign and source.config:
        return source.config | {"bos_token_id": None, "eos_token_id": foreign.end_id}, None
    generation = source.folder / "generation_config.json" if source.folder else None
    return source.config, read_json_object(generation) if generation and generation.exists() else None


def _open_weights(settings: ModelSettings, source: ModelSource) -> PretrainedWeights | None:
    if settings.init == "random":
        return None
    if source.folder is None:
        if settings.init == "pretrained":
            raise InputError(
                f"model.init=pretrained, but {settings.name} has no weights. "
                "Give a folder or a hub name as model.source, or set model.init=random."
            )
        return None
    # A hub repository may hold weights in a format that is never downloaded. That must not pass for having none.
    if settings.init is None and not is_hub_name(settings.source or "") and not has_weights(source.folder):
        return None
    is_on_hub = is_hub_name(settings.source or "")
    return open_pretrained(
        locate_folder(settings.source or "", WEIGHT_FILES) if is_on_hub else source.folder, source.spec
    )


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _anchored(name: str | None) -> str | None:
    """A path made absolute, so that run.toml works from any folder. Presets, `bytes` and hub names stay."""
    return name if name is None or name in (*PRESETS, *CLUSTERS, "bytes") or is_hub_name(name) else _absolute(name)
