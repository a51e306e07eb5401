"""Whether a job may go on from what its folder holds."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshwright.checkpoint.manifest import DamagedCheckpoint, DataState, Manifest, RunState, read_manifest
from meshwright.checkpoint.reader import hand_tuned_model
from meshwright.config.overrides import flatten
from meshwright.config.toml_file import read_toml
from meshwright.errors import InputError
from meshwright.models.config_keys import INERT_KEYS
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.job import Job

_MOST_SHOWN = 5


def data_state(job: Job, position: int) -> DataState:
    return DataState(
        position=position,
        fingerprint=job.samples.fingerprint,
        tokens=job.samples.tokens,
        tokenizer=job.tokenizer.fingerprint if job.tokenizer else None,
        seq_len=job.seq_len,
        proportions=job.samples.proportions,
        document_mask=job.config.data.document_mask,
        end_id=job.mask_at,
    )


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    old, new = flatten(old), flatten(new)
    return [f"{key}: {old[key]} -> {new[key]}" for key in old if key in new and old[key] != new[key]]


def data_differences(job: Job, state: RunState) -> list[str]:
    """The seed belongs here: with another order, a position no longer says which samples have been seen."""
    old, new = state.data.model_dump(), data_state(job, state.data.position).model_dump()
    return differences(
        {"data": old, "train.seed": state.random.seed}, {"data": new, "train.seed": job.config.train.seed}
    )


def data_begins_anew(job: Job, state: RunState) -> bool:
    """The mask changes how samples are read, and not which, so the position keeps its meaning."""
    return any(
        not change.startswith(("data.document_mask:", "data.end_id:")) for change in data_differences(job, state)
    )


def training_differences(job: Job, settings: Mapping[str, Any]) -> list[str]:
    harmless = {"train": {"validate_every", "validation_samples"}}
    current = job.config.model_dump(mode="json", include={"model", "train", "optimizer"}, exclude=harmless)
    return differences(settings, current)


def model_differences(job: Job, manifest: Manifest, folder: Path) -> list[str]:
    """The two kinds of blocks can go on from each other's checkpoints, where their parameters are the same."""
    model, saved = job.source.spec, hand_tuned_model(manifest, folder)
    if saved and not job.source.is_wrapped and (changes := differences(asdict(saved), asdict(model))):  # type: ignore[call-overload]
        return changes
    old: dict[str, Any] = {"frozen": manifest.module.frozen if manifest.module else [], **manifest.shapes}
    new: dict[str, Any] = {"frozen": model.frozen, **model.shapes}
    if not saved or job.source.is_wrapped:
        for side, config in ((old, manifest.state.config), (new, job.exported_config)):
            # Through JSON, as the saved one has come.
            side |= flatten(
                json.loads(json.dumps({key: value for key, value in config.items() if key not in INERT_KEYS}))
            )
    changes = [f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
    return changes[:_MOST_SHOWN]


def check_checkpoint(job: Job, manifest: Manifest, folder: Path) -> None:
    state = manifest.state
    if changes := model_differences(job, manifest, folder):
        raise InputError(
            f"{folder} holds another model than {job.config.model.name} ({'; '.join(changes)}). "
            "Choose another run.dir for a new model."
        )
    if (changes := data_differences(job, state)) and not job.allow_data_change:
        how = "with the new data, from its beginning" if data_begins_anew(job, state) else "with the change"
        raise InputError(
            f"{folder} was trained on other data ({'; '.join(changes)}), read from {state.settings['data']['train']}. "
            f"To go on {how}, set data.allow_change=true. Or choose another run.dir."
        )
    if state.step > job.config.train.steps:
        raise InputError(
            f"{folder} is already past train.steps={job.config.train.steps}. "
            f"Use train.steps={state.step} or more, or choose another run.dir."
        )


def has_work_left(job: Job, folder: RunFolder) -> bool:
    """Refuses a job that would misread or overwrite what is in the folder. It reads manifests, and no shards."""
    finished_at = max((event["step"] for event in folder.events.records() if event["kind"] == "finish"), default=0)
    if finished_at > job.config.train.steps and folder.model.exists():
        raise InputError(
            f"{folder.model} is from step {finished_at}, and would be replaced by an earlier one. "
            f"Use train.steps={finished_at} or more, or choose another run.dir."
        )
    if steps := folder.checkpoints.steps():
        for path in map(folder.checkpoints.folder, steps):
            with suppress(DamagedCheckpoint):
                check_checkpoint(job, read_manifest(path), path)
                break
        return True
    if folder.model.exists() and max((line["step"] for line in folder.metrics.records()), default=0) <= finished_at:
        stored = read_toml(folder.settings)
        changes = differences(stored, job.config.model_dump(mode="json") | {"run": {}, "layout": {}})
        if changes:
            raise InputError(
                f"run.dir={folder.path} holds a finished run with other settings ({'; '.join(changes)}), and no "
                "checkpoint to go on from. Choose another run.dir."
            )
        return False
    if folder.model.exists() or any(event["kind"] == "checkpoint" for event in folder.events.records()):
        raise InputError(
            f"The run in {folder.path} has come some way, and {folder.checkpoints.path} now has none to go on from. "
            "Put the checkpoints back, or choose another run.dir to begin again."
        )
    if next(folder.metrics.records(), None):
        changes = differences(
            read_toml(folder.settings),
            job.config.model_dump(include={"model": {"source", "factory"}, "data": {"train"}}),
        )
        if changes:
            raise InputError(f"run.dir={folder.path} holds another run ({'; '.join(changes)}). Choose another run.dir.")
    return True
