"""Restarting from the tier in memory: the ranks agree on the newest whole step, and read it as any checkpoint."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from meshwright.checkpoint.manifest import DamagedCheckpoint
from meshwright.checkpoint.memory.search import Copy, MemoryShard, newest_whole
from meshwright.checkpoint.memory.slots import Head, Receipt
from meshwright.checkpoint.reader import Checkpoint
from meshwright.comm.mesh import Mesh
from meshwright.runlog.events import is_a_restart
from meshwright.runlog.folder import RunFolder
from meshwright.trainer.job import Job
from meshwright.trainer.memory_tier import MemoryTier, gather_json
from meshwright.trainer.snapshot import design_of, make_manifest


class Recalled(NamedTuple):
    checkpoint: Checkpoint | None
    free_side: int
    damage: list[str]
    """What is wrong with each copy that was passed over."""


def recall(
    job: Job,
    mesh: Mesh,
    tier: MemoryTier,
    folder: RunFolder,
    store: dist.Store,
    stored_step: int,
    load: Callable[[Checkpoint], None],
) -> Recalled:
    """All ranks call this. It takes no step that is older than storage's newest, `stored_step`."""
    # After a failure that ends a job, such as a corruption, only a keeper that was started by hand can be left.
    if not gather_json(mesh, mesh.rank == 0 and is_a_restart(folder.read_events()))[0]:
        return Recalled(None, 0, [])
    own, broken = tier.slots.inventory()
    listed = [[each.model_dump(exclude={"head"}) for each in own], broken] if tier.is_first_on_node else [[], []]
    copies, damage = [], []
    for holder, (receipts, slots) in enumerate(gather_json(mesh, listed)):
        copies += [Copy(holder, Receipt(**each)) for each in receipts if each["step"] >= stored_step]
        damage += [f"The receipt of {slot} in the memory of {tier.hosts[holder]} is damaged." for slot in slots]
    while found := newest_whole(copies):
        holder, first = found[0][0]
        key = f"memory/{first.attempt}/{first.step}/{holder}"
        if mesh.rank == holder:
            store.set(key, next(each.head for each in own if each.slot == first.slot and each.head).model_dump_json())
        head = Head.model_validate_json(store.get(key))
        nearest = [min(each, key=lambda copy: not tier.is_here(copy.holder)) for each in found]
        shards = [MemoryShard(copy, tier.hosts[copy.holder], tier.read) for copy in nearest]
        checkpoint, fault = None, None
        if head.design != design_of(job):
            fault = [f"Step {first.step} in memory has other tensors, or trains them otherwise.", None]
        elif gather_json(mesh, mesh.rank > 0 or _continues_the_metrics(head, folder, stored_step))[0]:
            try:
                manifest = make_manifest(job, head.state, [copy.receipt.file for copy in nearest], head.frozen)
                load(checkpoint := Checkpoint(folder.checkpoints.folder(first.step), manifest, shards))
            except DamagedCheckpoint as error:
                fault = [str(error), error.file.copy.name if isinstance(error.file, MemoryShard) else None]
            tier.hang_up()
        else:
            fault = [f"Step {first.step} in memory is not the one that {folder.metrics.path.name} leads up to.", None]
        if not (faults := [each for each in gather_json(mesh, fault) if each]):
            if mesh.rank == 0:
                _restore_metrics(head, folder)
            return Recalled(checkpoint, 1 - first.side, damage)
        damage += dict.fromkeys(message for message, _ in faults)
        bad = {culprit for _, culprit in faults}
        # A fault that is no one copy's is the whole step's.
        bad |= {copy.name for each in found for copy in each if None in bad}
        copies = [copy for copy in copies if copy.name not in bad]
    return Recalled(None, 0, damage)


def _continues_the_metrics(head: Head, folder: RunFolder, stored_step: int) -> bool:
    """The folder may have been emptied, or trained on in another way, while a keeper lived on."""
    losses = {line["step"]: line["loss"] for line in head.lines}
    agrees = all(losses.get(line["step"], line["loss"]) == line["loss"] for line in folder.metrics.records())
    return agrees and max(folder.last_step(), stored_step) >= min(losses) - 1


def _restore_metrics(head: Head, folder: RunFolder) -> None:
    logged = folder.last_step()
    if missing := [line for line in head.lines if line["step"] > logged]:
        folder.metrics.cut()
        for line in missing:
            folder.metrics.append(line)
