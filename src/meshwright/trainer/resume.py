"""Where an attempt begins: at the newest checkpoint that all ranks can verify, in either tier, or at step 0."""

import functools
import itertools
import json
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshwright.checkpoint.manifest import DamagedCheckpoint, RunState
from meshwright.checkpoint.reader import Checkpoint, open_step
from meshwright.comm.mesh import Mesh
from meshwright.data.sample.stream import Stream
from meshwright.errors import InputError, StorageFault
from meshwright.models.weight_files import close_pickles
from meshwright.runlog.folder import RunFolder
from meshwright.spec.params import Box
from meshwright.trainer.compatibility import (
    Changes,
    check_checkpoint,
    data_differences,
    model_differences,
    stream_after,
)
from meshwright.trainer.job import Job
from meshwright.trainer.memory_resume import Recalled, recall
from meshwright.trainer.memory_tier import MemoryTier
from meshwright.trainer.step import Trainer


class Start(NamedTuple):
    stream: Stream
    saved: RunState | None
    damaged: dict[int, str]
    """The newer checkpoints that were passed over, by step, and what is wrong with each."""
    data_changes: Changes
    model_changes: Changes
    checkpoint: Checkpoint | None = None
    memory: Recalled | None = None
    """What the tier in memory gave, where there is one."""

    @property
    def is_from_memory(self) -> bool:
        return bool(self.memory and self.memory.checkpoint)

    @property
    def step(self) -> int:
        """The steps that are done."""
        return self.stream.step


def restore(
    job: Job, mesh: Mesh, trainer: Trainer, folder: RunFolder, store: dist.Store, tier: MemoryTier | None = None
) -> Start:
    """All ranks call this."""
    # One listing for all, because a network file system may show its clients different ones.
    if mesh.rank == 0:
        store.set("checkpoints", json.dumps(folder.checkpoints.steps()))
    steps, load = json.loads(store.get("checkpoints")), functools.partial(_load, job, mesh, trainer)
    memory = recall(job, mesh, tier, folder, store, max(steps, default=0), load) if tier else None

    def start_from(checkpoint: Checkpoint, damaged: dict[int, str]) -> Start:
        state = checkpoint.manifest.state
        trainer.load_routing_bias(state.routing_bias)
        changes = data_differences(job, state), model_differences(job, checkpoint.manifest, checkpoint.folder)
        return Start(stream_after(job, state), state, damaged, *changes, checkpoint, memory)

    if memory and memory.checkpoint:
        return start_from(memory.checkpoint, {})
    damaged: dict[int, str] = {}
    for step in steps:
        key, checkpoint = f"damage/{step}", None
        try:
            load(checkpoint := open_step(folder.checkpoints, step))
        except (DamagedCheckpoint, StorageFault) as error:
            store.compare_set(key, "", str(error))
            if isinstance(error, StorageFault):
                store.compare_set("storage fault", "", str(error))
        mesh.barrier()
        if checkpoint and not store.check([key]):
            return start_from(checkpoint, damaged)
        damaged[step] = store.get(key).decode()
    if damaged and store.check(["storage fault"]):
        raise StorageFault(store.get("storage fault").decode())
    if damaged:
        raise InputError(
            "Every checkpoint of this run is damaged. Restore one, or choose another run.dir to begin again.\n"
            + "\n".join(damaged.values())
        )
    if job.resumes:
        raise InputError(f"{folder.checkpoints.path} lost its checkpoints while the job was starting. Put them back.")
    # A copy in memory may have been loaded in part.
    for buffer in itertools.chain(*trainer.state().values()) if memory and memory.damage else ():
        buffer.zero_()
    trainer.load_initial(job.pretrained)
    close_pickles()
    return Start(job.stream, None, {}, {}, {}, None, memory)


def _load(job: Job, mesh: Mesh, trainer: Trainer, checkpoint: Checkpoint) -> None:
    check_checkpoint(job, checkpoint.manifest, checkpoint.folder)
    checkpoint.check_headers(mesh.rank, mesh.world.size)
    trainer.load_state(functools.partial(read_checkpoint, checkpoint))


def read_checkpoint(checkpoint: Checkpoint, kind: str, name: str, box: Box) -> torch.Tensor:
    return torch.from_numpy(checkpoint.read(kind, name, box))
