"""A finished run's `model/` and `adapter/`. Those of an earlier end are replaced, and the user's files stay."""

import math
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from meshwright.models import export
from meshwright.models.adapters import Lora, merged, peft_tensors, write_adapter
from meshwright.models.export_folder import staged
from meshwright.parallel.assembly import Assembler, ParallelReader
from meshwright.runlog.events import latest
from meshwright.runlog.folder import RunFolder
from meshwright.storage.cache import local_folder
from meshwright.storage.files import Place, place, sync
from meshwright.trainer.callback import Attempt, LoopCallback

_STAGING_KEY = "export staging"


class FinalModel(LoopCallback):
    """The files of the weights are dealt out to ranks all over the job, which write them at once."""

    def __init__(self, run: Attempt) -> None:
        if run.is_finished and run.mesh.rank == 0:
            finish = latest(run.folder.read_events(), "finish")
            is_written = finish and finish.step == run.step == run.folder.last_step() and run.folder.has_model()
            run.context.store.set("model is written", "yes" if is_written else "no")
        self._is_written = run.is_finished and run.context.store.get("model is written") == b"yes"

    def after_run(self, run: Attempt) -> None:
        if not run.is_finished or self._is_written:
            return
        job, trainer, folder, rank = run.job, run.trainer, run.folder, run.mesh.rank
        pieces, model = Assembler(run.mesh, trainer.unique_pieces(trainer.state()["weight"])), job.source.spec
        # The model comes last, for it marks the run as finished.
        if lora := Lora.of(model):
            tensors = peft_tensors(lora, model.shapes, pieces)
            if rank == 0:
                with _replacing(folder, folder.adapter) as staging:
                    write_adapter(staging, lora, tensors, job.config.model.model_dump())
            del tensors
        with ExitStack() as stack:
            if rank == 0:
                stale = [*[Path("config.json")] * bool(job.exported_config), *folder.tokenizer_files()]
                staging = stack.enter_context(_replacing(folder, folder.model, stale))
                run.context.store.set(_STAGING_KEY, os.fsencode(str(staging)))  # type: ignore[arg-type]
            run.mesh.barrier()
            staging = place(os.fsdecode(run.context.store.get(_STAGING_KEY)))
            writers = _choose_writers(run, staging)
            read = ParallelReader(pieces, [*model.shapes, *(lora.factors if lora else ())], writers)
            if rank in writers:
                files = export.WeightFiles(_contents(run), merged(lora, read), trainer.dtype)
                files.write(staging, writers.index(rank), len(writers))
            read.serve()
            if rank == 0:
                folder.check_owner()
                files.finish(staging)
                tokenizer = folder.tokenizer(job.tokenizer.fingerprint) if job.tokenizer else None
                export.write_description(staging, job.exported_config, job.generation_config, tokenizer, trainer.dtype)


def _choose_writers(run: Attempt, staging: Place) -> list[int]:
    """About one for each file, far apart so that they share no node's link. Rank 0 is the first."""
    weight_bytes = sum(map(math.prod, run.job.source.spec.shapes.values())) * run.trainer.dtype.itemsize
    # Files end between tensors, so they are not full.
    count = min(run.mesh.world.size, 2 * (weight_bytes // export.FILE_BYTES) + 1)
    is_chosen = run.mesh.rank in {number * run.mesh.world.size // count for number in range(count)}
    # A run that saves no checkpoints may have its folder on rank 0's own disk.
    can_write = torch.tensor([int(is_chosen and staging.exists())], device=run.mesh.device)
    return run.mesh.world.all_gather(can_write, "export").wait().cpu().nonzero().flatten().tolist()


def _contents(run: Attempt) -> export.Contents:
    model, weights = run.job.source.spec, run.job.weights
    carried = local_folder(run.folder.carried(weights.carried)) if weights.carried else None
    bias = run.trainer.routing_bias(weights.arrangement)
    return export.Contents(model.shapes, weights.arrangement.trained, getattr(model, "origin", None), carried, bias)


@contextmanager
def _replacing(folder: RunFolder, path: Place, stale: Collection[Path] = ()) -> Iterator[Place]:
    """Yields a folder to fill. On a disk, the first time, `path` then appears whole."""
    folder.check_owner()
    is_new = isinstance(path, Path) and not os.path.lexists(path)
    target = path.with_name(f".{path.name}.partial") if is_new else path.resolve()
    target.mkdir(exist_ok=True)
    with staged(target, stale) as staging:
        yield staging
        folder.check_owner()
    if is_new and isinstance(target, Path):
        target.rename(str(path))
        sync(folder.path)
