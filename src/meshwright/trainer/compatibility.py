"""How a job differs from a checkpoint, and whether it may go on from it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshwright.checkpoint.manifest import Manifest, RunState
from meshwright.checkpoint.reader import hand_tuned_model
from meshwright.config.data_sources import sources_of
from meshwright.config.overrides import flatten
from meshwright.config.settings import DataSettings, RunConfig
from meshwright.config.values import step_range
from meshwright.data.sample.state import DataState
from meshwright.data.sample.stream import Stream, infer_places
from meshwright.errors import InputError
from meshwright.models.config_keys import INERT_KEYS
from meshwright.spec.tuning import Tuning
from meshwright.storage.files import Place
from meshwright.trainer.job import Job

Changes = dict[str, tuple[Any, Any]]
"""By dotted key, the old value and the new."""
DEFAULTS = flatten(RunConfig().model_dump(mode="json"))
_MOST_SHOWN = 5
_OF_THE_STATE = ("model.freeze", "lora.", "optimizer.name")
_OF_THE_RECIPE = (*_OF_THE_STATE, "train.", "optimizer.", "moe.", "data.skip_steps")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    """Through JSON, as what was stored has come. A key that one side lacks is None there."""
    old, new = (flatten(json.loads(json.dumps(side, default=str))) for side in (old, new))
    return {key: (old.get(key), new.get(key)) for key in (*old, *new) if old.get(key) != new.get(key)}


def describe(changes: Changes) -> str:
    more = [f"{len(changes) - _MOST_SHOWN} more"] * (len(changes) > _MOST_SHOWN)
    return "; ".join([*(f"{key}: {old} -> {new}" for key, (old, new) in list(changes.items())[:_MOST_SHOWN]), *more])


def settings_differences(job: Job, stored: Mapping[str, Any]) -> Changes:
    """What was stored before a setting existed had its default, or what the run has since resolved it to."""
    new = job.config.model_dump(mode="json")
    resolved = {f"train.{key}": value for key, value in job.compiling.settings.items()}
    return differences(DEFAULTS | {"layout.ep": 1} | resolved | flatten(stored), flatten(new))


def training_differences(job: Job, stored: Mapping[str, Any]) -> Changes:
    """Those that change the numbers, and are neither the data nor the model itself."""
    return {
        key: change
        for key, change in settings_differences(job, stored).items()
        if key.startswith(("model.dropout", "model.implementation", *_OF_THE_RECIPE))
        and not key.startswith("train.validat")
    }


def data_state(job: Job, stream: Stream, step: int) -> DataState:
    position = stream.position_after(step)
    return DataState(
        position=position,
        fingerprint=job.samples.fingerprint,
        tokens=job.samples.tokens,
        tokenizer=job.tokenizer.fingerprint if job.tokenizer else None,
        seq_len=job.seq_len,
        proportions=job.samples.proportions,
        document_mask=job.config.data.document_mask,
        end_id=job.mask_at,
        places=stream.samples.places_at(position),
        skipped=stream.skipped_by(step),
        aliases=job.aliases,
        reads_cards=any(corpus.reads_cards for corpus in job.corpora),
    )


def stream_after(job: Job, state: RunState) -> Stream:
    places = state.data.places
    if places is None:
        named = sources_of(DataSettings(train=state.settings["data"]["train"]).train or ())
        places = infer_places(state.data, state.random.seed, named, job.samples)
    return job.stream.resumed(state.step, state.data, places)


def data_differences(job: Job, state: RunState) -> Changes:
    """The seed belongs here, for it orders the samples."""
    old, new = (
        data.model_dump(exclude={"position", "places", "skipped", "aliases", "reads_cards"})
        for data in (state.data, data_state(job, job.stream, 0))
    )
    return differences(
        {"data": old, "train.seed": state.random.seed}, {"data": new, "train.seed": job.config.train.seed}
    )


def shape_differences(job: Job, manifest: Manifest) -> Changes:
    """The two kinds of blocks can go on from each other's checkpoints, where their parameters are the same."""
    return differences(manifest.shapes, job.source.spec.shapes)


def _check_tuning(job: Job, manifest: Manifest, folder: Place) -> None:
    """The checkpoint has the state of one choice of adapters, frozen weights and optimizer."""
    model, lora = job.source.spec, manifest.lora
    rules = {name: param.rule for name, param in model.whole_params.items() if param.rule in ("frozen", "muon")}
    adapters = (lora.rank, lora.alpha, set(lora.adapters)) if lora else (0, 0.0, set())
    if (manifest.rules, adapters) != (rules, (model.tuning.rank, model.tuning.alpha, set(model.adapters))):
        settings = settings_differences(job, manifest.state.settings).items()
        changes = {key: change for key, change in settings if key.startswith(_OF_THE_STATE)}
        changes = changes or differences({"frozen or Muon's": manifest.rules}, {"frozen or Muon's": rules})
        raise InputError(
            f"{folder} trains other parameters, or by another rule ({describe(changes)}). To go on, give the settings "
            "that it had. To start anew from its weights, export them as the model.source of another run.dir."
        )


def model_differences(job: Job, manifest: Manifest, folder: Place) -> Changes:
    """In what the model computes with its parameters."""
    saved, state = hand_tuned_model(manifest, folder), manifest.state
    if saved and not job.source.is_wrapped:
        return differences(asdict(saved), asdict(job.source.spec.with_tuning(Tuning())))  # type: ignore[call-overload]
    old, new = (
        {key: config[key] for key in config if key not in INERT_KEYS} for config in (state.config, job.exported_config)
    )
    old["model.factory"], new["model.factory"] = state.settings["model"].get("factory"), job.config.model.factory
    if manifest.module and manifest.module.design:
        old["the layers' design"], new["the layers' design"] = manifest.module.design, job.source.design
    return differences(old, new)


def check_checkpoint(job: Job, manifest: Manifest, folder: Place) -> None:
    state, config = manifest.state, job.config
    model_changes = model_differences(job, manifest, folder)
    if changes := shape_differences(job, manifest):
        raise InputError(
            f"{folder} holds another model than {config.model.name} ({describe(model_changes or changes)}). "
            "Choose another run.dir for a new model. To start it from these weights, export them as its model.source."
        )
    _check_tuning(job, manifest, folder)
    _check_origin(job, state, folder)
    if not job.allow_change and state.step != config.run.branch_step:
        if model_changes:
            raise InputError(
                f"{folder} holds another model than {config.model.name} ({describe(model_changes)}), with tensors of "
                "the same shapes. To go on with the change, set data.allow_change=true. Or choose another run.dir."
            )
        if changes := data_differences(job, state):
            raise InputError(
                f"{folder} was trained on other data ({describe(changes)}), read from "
                f"{state.settings['data']['train']}. To go on with the change, set data.allow_change=true. "
                "Or choose another run.dir."
            )
    if state.step > config.train.steps:
        raise InputError(
            f"{folder} is already past train.steps={config.train.steps}. "
            f"Use train.steps={state.step} or more, or choose another run.dir."
        )
    _check_skips(job, state, folder)


def _check_origin(job: Job, state: RunState, folder: Place) -> None:
    """Weights that are named and not used would be ignored in silence."""
    earlier, model = state.settings["model"], job.config.model
    if state.origin or not job.weights.origin:
        is_same = state.origin == job.weights.origin and earlier.get("init", model.init) == model.init
    else:
        # Before version 3 there is only the path. Weights that have left it may have moved here.
        source = str(earlier.get("source"))
        has_moved = Path(source).is_absolute() and not Path(source).exists()
        is_same = earlier.get("init") == "pretrained" and (source == model.source or has_moved)
    if not is_same:
        was = f"the weights that {earlier['source']} had then" if earlier["init"] == "pretrained" else "random weights"
        now = f"the other weights of {model.source}" if model.init == "pretrained" else "model.init=random"
        raise InputError(
            f"{folder} began with {was}, and going on from it would ignore {now}. To start from those, choose "
            "another run.dir. To go on, leave model.source and model.init out, or give a config.json alone."
        )


def _check_skips(job: Job, state: RunState, folder: Place) -> None:
    earlier = [range(first, last + 1) for first, last in state.data.skipped]
    done = state.step + sum(map(len, earlier))
    for skip in map(step_range, job.config.data.skip_steps):
        for number in range(skip.start, min(skip.stop, done + 1)):
            if not any(number in each for each in earlier):
                raise InputError(
                    f"data.skip_steps has {number}, and {folder} has already trained on the batch of that number, "
                    "which `meshwright batch` gives for each step. To undo it, "
                    "branch from an earlier checkpoint, with run.branch_from, run.branch_step and a new run.dir."
                )
