"""From settings to a job: whatever was left out is filled in, and bad input is refused, before any rank starts."""

import functools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from meshwright.data.corpus import Corpus, open_corpus
from meshwright.data.tokenizer import TOKENIZER_FILES, Tokenizer, has_tokenizer, load_tokenizer
from meshwright.errors import InputError
from meshwright.kernels.device import choose_precision
from meshwright.model.pretrained import WEIGHT_FILES, PretrainedWeights, has_weights, open_pretrained
from meshwright.spec.cluster import DeviceType
from meshwright.spec.durations import parse_duration
from meshwright.spec.files import is_hub_name, read_json_object
from meshwright.spec.layout import Layout, check_layout, complete_layout
from meshwright.spec.presets import PRESETS
from meshwright.spec.settings import ModelSettings, RunConfig
from meshwright.spec.source import ModelSource, open_model_source
from meshwright.watch.heartbeat import DEFAULT_TIMEOUT_S

_DEFAULT_SEQ_LEN = 2048


@dataclass(frozen=True)
class Job:
    config: RunConfig
    """Resolved: as it is written to run.toml."""
    source: ModelSource
    layout: Layout
    seq_len: int
    corpus: Corpus
    tokenizer: Tokenizer | None
    pretrained: PretrainedWeights | None
    device_type: DeviceType
    exported_config: dict[str, Any]
    generation_config: dict[str, Any] | None
    allow_data_change: bool
    """It holds for this command alone, so `config` never has it."""

    @property
    def run_dir(self) -> Path:
        return run_dir_of(self.config)

    @property
    def hang_timeout_s(self) -> float:
        return parse_duration(self.config.run.hang_timeout) if self.config.run.hang_timeout else DEFAULT_TIMEOUT_S


def run_dir_of(config: RunConfig) -> Path:
    name = Path(config.model.source or "").name.removesuffix(".json")
    return Path(config.run.dir or f"runs/{name}").expanduser().absolute()


def resolve_job(config: RunConfig, devices: int, device_type: DeviceType) -> Job:
    """The cheap checks come first, so that a wrong layout is refused before a download or a tokenization."""
    source = open_model_source(config.model, TOKENIZER_FILES)
    if config.data.train is None:
        raise InputError("data.train is not set. Give a text file, a folder of them, or a .npy of token ids.")
    model, global_batch = source.spec, config.train.global_batch
    seq_len = config.data.seq_len or min(_DEFAULT_SEQ_LEN, model.max_positions)
    if model.sliding_window is not None and seq_len > model.sliding_window:
        raise InputError(
            f"{config.model.source} has sliding_window={model.sliding_window}, which is not implemented and would "
            f"take effect at data.seq_len={seq_len}. Use data.seq_len={model.sliding_window} or less."
        )
    precision = choose_precision(config.train.precision, device_type)
    if config.checkpoint.every != "auto" and (config.checkpoint.mtbf or config.checkpoint.cost):
        raise InputError(
            f"checkpoint.mtbf and .cost have no effect with checkpoint.every={config.checkpoint.every}. "
            "Use auto, or leave them out."
        )
    layout = complete_layout(config.layout, devices)
    check_layout(layout, model, seq_len, global_batch)
    corpus, tokenizer, tokenizer_name = _open_data(config, config.data.train, source)
    corpus.check_fits(model.vocab, seq_len, global_batch)
    pretrained = _open_weights(config.model, source)
    resolved = config.replace(data={"allow_change": False}).replace(
        model={"source": _anchored(config.model.source), "init": "pretrained" if pretrained else "random"},
        data={"train": _absolute(config.data.train), "seq_len": seq_len, "tokenizer": _anchored(tokenizer_name)},
        train={"precision": precision},
        layout=asdict(layout),
        run={"dir": run_dir_of(config), "device": device_type},
    )
    described = _describe_for_export(source, tokenizer if tokenizer_name != config.model.source else None)
    return Job(
        resolved,
        source,
        layout,
        seq_len,
        corpus,
        tokenizer,
        pretrained,
        device_type,
        *described,
        config.data.allow_change,
    )


def _describe_for_export(
    source: ModelSource, foreign: Tokenizer | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """config.json and generation_config.json. With a foreign tokenizer, the source's special tokens mean nothing."""
    if foreign:
        return source.config | {"bos_token_id": None, "eos_token_id": foreign.end_id}, None
    generation = source.folder / "generation_config.json" if source.folder else None
    return source.config, read_json_object(generation) if generation and generation.exists() else None


def _open_data(config: RunConfig, data: str, source: ModelSource) -> tuple[Corpus, Tokenizer | None, str | None]:
    """Token ids that come without a tokenizer, for a model that has none, are not taken to be bytes."""
    has_own = source.folder is not None and has_tokenizer(source.folder)
    name = config.data.tokenizer or (config.model.source if has_own else None)
    load = functools.cache(lambda: load_tokenizer(name or "bytes"))
    corpus = open_corpus(data, load, Path(config.data.cache_dir).expanduser() if config.data.cache_dir else None)
    if name is None and corpus.tokenizer_fingerprint != load().fingerprint:
        return corpus, None, None
    if corpus.tokenizer_fingerprint not in (None, load().fingerprint):
        raise InputError(f"{data} was prepared with another tokenizer than {name}. Set data.tokenizer to that one.")
    return corpus, load(), name or "bytes"


def _open_weights(settings: ModelSettings, source: ModelSource) -> PretrainedWeights | None:
    if settings.init == "random":
        return None
    if source.folder is None:
        if settings.init == "pretrained":
            raise InputError(
                f"model.init=pretrained, but {settings.source} has no weights. "
                "Give a folder or a hub name as model.source, or set model.init=random."
            )
        return None
    # A hub repository may hold weights in a format that is never downloaded. That must not pass for having none.
    if settings.init is None and not is_hub_name(settings.source or "") and not has_weights(source.folder):
        return None
    return open_pretrained(open_model_source(settings, WEIGHT_FILES).folder or source.folder, source.spec)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _anchored(name: str | None) -> str | None:
    """A path made absolute, so that run.toml works from any folder. Presets, `bytes` and hub names stay."""
    return name if name is None or name in (*PRESETS, "bytes") or is_hub_name(name) else _absolute(name)
