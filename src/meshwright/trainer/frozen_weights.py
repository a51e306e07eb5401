"""Writing a run's frozen weights, once. They come from their source, for a rank holds them only as it multiplies."""

import json
import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from meshwright.checkpoint.directory import frozen_beside
from meshwright.checkpoint.manifest import FileRecord, FrozenRecord
from meshwright.checkpoint.reader import Checkpoint
from meshwright.checkpoint.shard_file import TileFile, tile_key, tile_shape
from meshwright.comm.mesh import Mesh
from meshwright.errors import RunError, StorageFault
from meshwright.models.weight_files import close_pickles
from meshwright.parallel.bucket import Reader
from meshwright.retries import retried
from meshwright.runlog.folder import RunFolder
from meshwright.spec.params import Box, Shapes, whole_box
from meshwright.storage.files import Place
from meshwright.storage.safetensors import FLOAT_TYPES, TensorHeader
from meshwright.trainer.callback import Attempt, LoopCallback
from meshwright.trainer.job import Job
from meshwright.trainer.resume import read_checkpoint
from meshwright.trainer.snapshot import attempt_name

_REPORTS = "frozen reports"
_TILES_A_READ = 32


class FrozenWeights(LoopCallback):
    """Before an attempt's first step, it sees to it that the run has them, for the checkpoints of either tier."""

    def __init__(self, resumed: Checkpoint | None) -> None:
        self._resumed = resumed
        self.record: FrozenRecord | None = None

    def before_step(self, run: Attempt) -> None:
        if self.record is None and run.job.source.spec.frozen:
            with run.between_steps():
                self.record = _keep(run.job, run.mesh, run.folder, run.context.store, self._resumed)
        self._resumed = None


def _keep(job: Job, mesh: Mesh, folder: RunFolder, store: dist.Store, resumed: Checkpoint | None) -> FrozenRecord:
    model, checkpoints = job.source.spec, folder.checkpoints
    if resumed:
        if (record := resumed.manifest.frozen) and frozen_beside(resumed.folder) == checkpoints.frozen.resolve():
            return record
        read: Reader = partial(read_checkpoint, resumed, "weight")
        is_bf16 = record is not None and record.dtype == "BF16"
    else:
        read = job.pretrained or model.random_weights(job.config.train.seed)
        is_bf16 = job.pretrained is not None and job.pretrained.is_bf16(model.frozen)
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    holders = _deal_out({name: model.shapes[name] for name in model.frozen}, mesh.world.size)
    path, files = checkpoints.shard(0, attempt_name(store), mesh.rank), max(holders.values()) + 1
    # Rank 0 has cleared the scratch folders by then.
    mesh.barrier()
    if mesh.rank < files:
        own = [name for name in holders if holders[name] == mesh.rank]
        try:
            report: object = _write(path, {name: model.shapes[name] for name in own}, read, dtype).model_dump()
        except (OSError, StorageFault) as error:
            report = f"rank {mesh.rank} could not write {path}: {getattr(error, 'strerror', None) or error}"
        store.append(_REPORTS, json.dumps([mesh.rank, report]) + "\n")  # type: ignore[attr-defined]
        # `append` does not wait for the store's answer, and this does.
        store.check([_REPORTS])
    close_pickles()
    mesh.barrier()
    reports = [report for _, report in sorted(map(json.loads, store.get(_REPORTS).splitlines()))]
    if failure := next((report for report in reports if isinstance(report, str)), None):
        raise RunError(f"The frozen weights, which every checkpoint needs, cannot be kept: {failure.rstrip('.')}.")
    if mesh.rank == 0:
        folder.check_owner()
        checkpoints.publish_frozen(path.parent, [report["name"] for report in reports])
    mesh.barrier()
    return FrozenRecord(dtype=FLOAT_TYPES[dtype.itemsize], files=reports, holders=holders)


def _deal_out(shapes: Shapes, ranks: int) -> dict[str, int]:
    """Whole parameters, in runs of about equal size, so that a rank reads neighbours. The first ranks get them."""
    holders: dict[str, int] = {}
    share, rank, held = sum(map(math.prod, shapes.values())) / ranks, 0, 0
    for name, shape in shapes.items():
        holders[name], held = rank, held + math.prod(shape)
        if held >= share and rank < ranks - 1:
            rank, held = rank + 1, 0
    return holders


@retried
def _write(path: Place, shapes: Shapes, read: Reader, dtype: torch.dtype) -> FileRecord:
    bands = [(name, band, tiles) for name, shape in shapes.items() for band, tiles in _bands(whole_box(shape))]
    kind = FLOAT_TYPES[dtype.itemsize], dtype.itemsize
    headers = {tile_key("weight", name, t): TensorHeader(t.shape, *kind) for name, _, tiles in bands for t in tiles}

    def contents() -> Iterator[memoryview]:
        for name, band, tiles in bands:
            values = read(name, band).to(dtype)
            yield from (
                values[tile.within(band)].flatten().contiguous().view(torch.uint8).numpy().data for tile in tiles
            )

    return TileFile(headers).write(path, contents)


def _bands(box: Box) -> Iterator[tuple[Box, list[Box]]]:
    height, width = tile_shape(box)
    return ((band, list(band.tiles(height, width))) for band in box.tiles(height, _TILES_A_READ * width))
