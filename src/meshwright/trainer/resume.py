"""Where an attempt begins: at the newest checkpoint that all ranks can verify, or at the initial weights."""

import functools
import json
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshwright.checkpoint.manifest import DamagedCheckpoint, RunState
from meshwright.checkpoint.reader import Checkpoint, open_step
from meshwright.comm.mesh import Mesh
from meshwright.errors import InputError
from meshwright.runlog.folder import RunFolder
from meshwright.spec.params import Box
from meshwright.trainer.compatibility import check_checkpoint, data_begins_anew
from meshwright.trainer.job import Job
from meshwright.trainer.step import Trainer


class Start(NamedTuple):
    step: int
    """The steps that are done."""
    position: int
    """In the training stream."""
    saved: RunState | None
    damaged: dict[int, str]
    """The newer checkpoints that were passed over, by step, and what is wrong with each."""


def restore(job: Job, mesh: Mesh, trainer: Trainer, folder: RunFolder, store: dist.Store) -> Start:
    """All ranks call this. It writes nothing."""
    # One listing for all, because a network file system may show its clients different ones.
    if mesh.rank == 0:
        store.set("checkpoints", json.dumps(folder.checkpoints.steps()))
    damaged: dict[int, str] = {}
    for step in json.loads(store.get("checkpoints")):
        key, state = f"damage/{step}", None
        try:
            state = _load(job, mesh, trainer, open_step(folder.checkpoints, step))
        except DamagedCheckpoint as error:
            store.compare_set(key, "", str(error))
        mesh.barrier()
        if state is not None and not store.check([key]):
            return Start(step, 0 if data_begins_anew(job, state) else state.data.position, state, damaged)
        damaged[step] = store.get(key).decode()
    if damaged:
        raise InputError(
            "Every checkpoint of this run is damaged. Restore one, or choose another run.dir to begin again.\n"
            + "\n".join(damaged.values())
        )
    trainer.parameters.load(job.pretrained or job.source.spec.random_weights(job.config.train.seed))
    return Start(0, 0, None, {})


def _load(job: Job, mesh: Mesh, trainer: Trainer, checkpoint: Checkpoint) -> RunState:
    state = checkpoint.manifest.state
    check_checkpoint(job, checkpoint.manifest, checkpoint.folder)
    checkpoint.check_headers(mesh.rank, mesh.world.size)
    trainer.load_state(functools.partial(_read, checkpoint))
    return state


def _read(checkpoint: Checkpoint, kind: str, name: str, box: Box) -> torch.Tensor:
    return torch.from_numpy(checkpoint.read(kind, name, box))
