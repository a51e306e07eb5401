"""What a checkpoint holds of a rank and of the run, in whichever tier it is kept."""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist
import xxhash
from torch import Tensor

from meshwright.checkpoint.index import describe_groups
from meshwright.checkpoint.manifest import KINDS, VERSION, FileRecord, FrozenRecord, Manifest, RandomState, RunState
from meshwright.data.sample.stream import Stream
from meshwright.models.adapters import Lora
from meshwright.spec.layout import Layout
from meshwright.spec.params import Box
from meshwright.trainer.compatibility import data_state
from meshwright.trainer.job import Job
from meshwright.trainer.step import Trainer


class SavedPart(NamedTuple):
    """Of one bucket's weights or moments, what only this rank saves."""

    kind: str
    values: Tensor
    pieces: list[tuple[str, Box, int]]
    """Boxes of parameters, with their offsets. They fill `values`, end to end."""


def saved_parts(trainer: Trainer) -> list[SavedPart]:
    parts = []
    for kind in KINDS:
        for bucket, buffer in zip(trainer.parameters.buckets, trainer.state()[kind], strict=True):
            if bucket.plan.is_first_copy and not bucket.plan.is_frozen and len(buffer):
                pieces = [(param.name, box, offset) for param, box, offset in bucket.plan.pieces(bucket.part)]
                parts.append(SavedPart(kind, bucket.own_part(buffer)[: sum(box.size for _, box, _ in pieces)], pieces))
    return parts


def attempt_name(store: dist.Store) -> str:
    """The same on all ranks."""
    return store.compare_set("saver", "", uuid.uuid4().hex[:8]).decode()


def run_state(job: Job, trainer: Trainer, stream: Stream, step: int, loss: float | None) -> RunState:
    return RunState(
        step=step,
        data=data_state(job, stream, step),
        random=RandomState(seed=job.config.train.seed),
        settings=job.config.model_dump(mode="json"),
        config=job.exported_config,
        generation_config=job.generation_config,
        origin=job.weights.origin,
        loss=loss,
        routing_bias=trainer.routing_bias(job.weights.arrangement),
    )


def make_manifest(job: Job, state: RunState, files: Sequence[FileRecord], frozen: FrozenRecord | None) -> Manifest:
    """For the files of the layout that `state` names, in the order of its ranks."""
    layout = state.settings["layout"]
    groups = describe_groups(job.source.spec, Layout(**layout | {"order": tuple(layout["order"])}), state.data.seq_len)
    saved = {"state": state, "groups": groups, "files": files, "frozen": frozen}
    return Manifest.model_validate({"version": VERSION, "kinds": KINDS, **saved, **_model_records(job)})


def design_of(job: Job) -> str:
    """A digest of what a manifest says of the model's tensors, and of how each is trained."""
    # An export's spelling is left out: an attempt may take it from the source, or from the run's own checkpoint.
    records = _model_records(job) | {"module": job.source.design, "frozen": sorted(job.source.spec.frozen)}
    return xxhash.xxh3_64_hexdigest(ascii(records).encode())


def _model_records(job: Job) -> dict[str, object]:
    model, module = job.source.spec, None
    if job.source.is_wrapped:
        stored = [group._asdict() for group in job.weights.arrangement.trained]
        module = {"stored": stored, "frozen": model.frozen, "carried": job.weights.carried, "design": job.source.design}
    muon, lora = [name for name, param in model.whole_params.items() if param.rule == "muon"], Lora.of(model)
    return {"shapes": model.shapes, "module": module, "muon": muon, "lora": lora and lora._asdict()}
