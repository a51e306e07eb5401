"""Reading any box of any tensor from a checkpoint, whatever layout wrote it. No byte is used unverified."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meshwright.checkpoint.directory import CheckpointDir, frozen_beside
from meshwright.checkpoint.index import Index
from meshwright.checkpoint.manifest import NAME, DamagedCheckpoint, Manifest, read_manifest
from meshwright.checkpoint.shard_file import Tile, Values, read_tiles, read_values
from meshwright.errors import InputError
from meshwright.models.config_keys import NotHandTuned
from meshwright.models.families import parse_config
from meshwright.spec.model import ModelSpec
from meshwright.spec.params import Box, whole_box
from meshwright.storage.files import Place, Readable

_CACHED_HEADERS = 256
_VERIFY_ELEMENTS = 2**22


class Checkpoint:
    """Every method raises DamagedCheckpoint for what it finds missing or changed."""

    def __init__(self, folder: Place, manifest: Manifest | None = None, shards: Sequence[Readable] = ()) -> None:
        """One that lies in memory comes with its manifest and its shards, and with the folder that it would have."""
        self.folder = folder
        self.manifest = manifest = manifest or read_manifest(folder)
        self.model = hand_tuned_model(manifest, folder)
        if self.model and manifest.shapes != self.model.shapes:
            raise DamagedCheckpoint(f"{folder / NAME} lists other tensors than its model has.")
        self._index = Index(manifest.groups)
        paths: Sequence[Path | Readable] = shards or [folder / file.name for file in manifest.files]
        files = self._files = [(path, file, "F32") for path, file in zip(paths, manifest.files, strict=True)]
        self._frozen: dict[str, list[int]] = {}
        if frozen := manifest.frozen:
            self._frozen = {name: [len(files) + number] for name, number in frozen.holders.items()}
            beside = frozen_beside(folder)
            files += [(beside / file.name, file, frozen.dtype) for file in frozen.files]
        self._tiles_in = functools.lru_cache(_CACHED_HEADERS)(lambda number: read_tiles(*files[number]))
        # Consecutive reads share a row of tiles.
        self._last_read: dict[Tile, Values] = {}

    def read(self, kind: str, name: str, wanted: Box) -> Values:
        parts = [
            (tile, shared)
            for number in self._frozen.get(name) or dict.fromkeys(self._index.files_with(name, wanted))
            for tile in self._tiles_in(number).get((kind, name), ())
            if (shared := tile.box.overlap(wanted)).size
        ]
        # Counted first, so that no more is allocated than the files really hold.
        if sum(shared.size for _, shared in parts) == wanted.size:
            values, filled = np.empty(wanted.shape, dtype=np.float32), np.zeros(wanted.shape, dtype=bool)
            held = {tile: self._last_read[tile] for tile, _ in parts if tile in self._last_read}
            self._last_read = held | read_values(tile for tile, _ in parts if tile not in held)
            for tile, shared in parts:
                values[shared.within(wanted)] = self._last_read[tile][shared.within(tile.box)]
                filled[shared.within(wanted)] = True
            if filled.all():
                return values
        raise DamagedCheckpoint(f"{self.folder / NAME} does not lead to each element of the {kind} of {name} once.")

    def check_headers(self, share: int = 0, shares: int = 1) -> None:
        """That the files are there and whole, even those that hold no tile."""
        for number in range(share, len(self._files), shares):
            self._tiles_in(number)

    def verify(self) -> None:
        """Read every byte."""
        self.check_headers()
        for name, shape in self.manifest.all_shapes.items():
            for kind in self.manifest.kinds_of(name):
                for band in whole_box(shape).bands(_VERIFY_ELEMENTS):
                    self.read(kind, name, band)


def hand_tuned_model(manifest: Manifest, folder: Place) -> ModelSpec | None:
    """None for a wrapped module, which the manifest describes itself."""
    if manifest.module:
        return None
    try:
        return parse_config(manifest.state.config, str(folder), manifest.state.settings["model"]["ignore_keys"])
    except NotHandTuned as reason:
        raise InputError(f"{reason} in this release of Meshwright. Upgrade it.") from None


def open_step(checkpoints: CheckpointDir, step: int) -> Checkpoint:
    checkpoint = Checkpoint(checkpoints.folder(step))
    if (held := checkpoint.manifest.state.step) != step:
        raise DamagedCheckpoint(f"{checkpoint.folder} holds step {held}, not the step in its name.")
    return checkpoint
