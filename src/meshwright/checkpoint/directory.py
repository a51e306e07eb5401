"""A run's `checkpoints/` folder: which are complete, which are kept, and the commit that makes one so.

On a disk a checkpoint gets its name in one rename, and loses it so too. An object store has no rename, so there the
manifest is the commit: it is put last, on the condition that there is none, and removed first.
"""

import os
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic

from meshwright.checkpoint import manifest
from meshwright.retries import retried
from meshwright.storage.files import P, Place, copy_file, durable_file, kept_fresh, remove_tree, sync
from meshwright.storage.objects import ObjectPath

MILESTONE = "KEEP"
"""A checkpoint with a file of this name is never pruned."""
FROZEN = "frozen"
_COMPLETE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_SCRATCH, _PIN, _DAMAGED = ".scratch-", ".pin-", "damaged-"
_PRUNED = "pruned"
# Long enough for the clocks of two hosts to differ.
_PIN_LASTS_S = 600.0
_REQUESTS_AT_ONCE = 8


def frozen_beside(checkpoint: Place) -> Place:
    """The folder of its frozen weights. A checkpoint may be a link to another run's."""
    return (checkpoint.resolve().parent / FROZEN).resolve()


def checkpoint_dir(path: Place) -> "CheckpointDir":
    return DiskCheckpoints(path) if isinstance(path, Path) else ObjectCheckpoints(path)


class _Checkpoints(ABC, Generic[P]):
    def __init__(self, path: P) -> None:
        self.path: P = path
        self.frozen: P = path / FROZEN

    def folder(self, step: int) -> P:
        return self.path / f"step-{step:08d}"

    @retried
    def steps(self) -> list[int]:
        """Newest first."""
        names = (entry.name for entry in self.path.iterdir()) if self.path.is_dir() else ()
        return sorted((int(match[1]) for name in names if (match := _COMPLETE.fullmatch(name))), reverse=True)

    @abstractmethod
    def shard(self, step: int, writer: str, rank: int) -> P:
        """Where a rank writes. `writer` keeps one that outlived its attempt out of the next attempt's save.

        Step 0 is the frozen weights.
        """

    @abstractmethod
    def publish(self, scratch: Place, content: manifest.Manifest, is_milestone: bool = False) -> P:
        """`scratch` is the folder of the shards, which must be stored. It fails if the step has a checkpoint."""

    @abstractmethod
    def publish_frozen(self, scratch: Place, names: Collection[str]) -> None:
        """Call it only while no checkpoint of this run refers to any earlier frozen weights."""

    @abstractmethod
    def discard(self, scratch: Place) -> None:
        """What a failed save has written."""

    @abstractmethod
    def adopt(self, checkpoint: Place) -> None:
        """Take in another run's checkpoint, with its frozen weights."""

    @abstractmethod
    def set_aside(self, step: int) -> P:
        """Free a damaged checkpoint's name. Nothing is deleted: the fault may have been the storage's, and passing."""

    @abstractmethod
    def clear_scratch(self) -> None:
        """Whatever earlier attempts left unfinished."""

    @abstractmethod
    def _remove(self, steps: Collection[int]) -> None:
        """These, and what an earlier call failed to remove."""

    @contextmanager
    def pinned(self, step: int) -> Iterator[None]:
        """Keep a live job from pruning that checkpoint. A reader who may not write here has to do without."""
        pin = self.path / f"{_PIN}{step}-{uuid.uuid4().hex[:8]}"
        with suppress(OSError):
            pin.touch()
        try:
            with kept_fresh(pin):
                yield
        finally:
            with suppress(OSError):
                pin.unlink()

    @retried
    def prune(self, keep: int, spared: Collection[int] = ()) -> None:
        """Call it only after a publication, so that the newest checkpoint is known to be good."""
        old = (step for step in self.steps()[keep:] if step not in spared)
        self._remove([step for step in old if not ((self.folder(step) / MILESTONE).exists() or self._is_pinned(step))])

    def _is_pinned(self, step: int) -> bool:
        for pin in self.path.glob(f"{_PIN}{step}-*"):
            with suppress(FileNotFoundError):
                if time.time() - pin.stat().st_mtime < _PIN_LASTS_S:
                    return True
                pin.unlink()
        return False


class DiskCheckpoints(_Checkpoints[Path]):
    def scratch(self, step: int, writer: str) -> Path:
        return self.path / f"{_SCRATCH}{step}-{writer}"

    def shard(self, step: int, writer: str, rank: int) -> Path:
        return self.scratch(step, writer) / f"rank-{rank:05d}.safetensors"

    @retried
    def publish(self, scratch: Place, content: manifest.Manifest, is_milestone: bool = False) -> Path:
        """A retry goes on from where the last try came."""
        folder, scratch = self.folder(content.state.step), self.path / scratch.name
        if scratch.exists() or not folder.exists():
            if is_milestone:
                (scratch / MILESTONE).touch()
            (scratch / manifest.NAME).unlink(missing_ok=True)
            sync(scratch)
            with durable_file(scratch / manifest.NAME) as file:
                file.write(content.sealed())
            sync(scratch)
            # This fails if the name is taken, so a save never touches an older one.
            scratch.rename(folder)
        sync(self.path)
        sync(self.path.parent)
        return folder

    @retried
    def publish_frozen(self, scratch: Place, names: Collection[str] = ()) -> None:
        if (scratch := self.path / scratch.name).exists():
            sync(scratch)
            remove_tree(self.frozen)
            scratch.rename(self.frozen)
        sync(self.path)

    def discard(self, scratch: Place) -> None:
        remove_tree(scratch)

    @retried
    def adopt(self, checkpoint: Place) -> None:
        if (frozen := frozen_beside(checkpoint)).is_dir():
            self.publish_frozen(self._linked(frozen))
        self._linked(checkpoint).rename(self.path / checkpoint.name)
        sync(self.path)

    def _linked(self, source: Place) -> Path:
        """A scratch copy, of hard links where both lie on one file system."""
        scratch = self.path / f"{_SCRATCH}adopted"
        remove_tree(scratch)
        scratch.mkdir(parents=True)
        for path in source.iterdir():
            with suppress(OSError):
                if path.name != MILESTONE and isinstance(path, Path):
                    os.link(path, scratch / path.name)
        _copy_files(source, scratch, but={MILESTONE, *(path.name for path in scratch.iterdir())})
        sync(scratch)
        return scratch

    def _remove(self, steps: Collection[int]) -> None:
        for step in steps:
            self.folder(step).rename(self.scratch(step, _PRUNED))
        if unlisted := sorted(self.path.glob(f"{_SCRATCH}*-{_PRUNED}")):
            # Or else a power cut could bring back the name of a folder that has lost files.
            sync(self.path)
        for folder in unlisted:
            # A link leads to another run's checkpoint, which is not ours to remove.
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)

    def set_aside(self, step: int) -> Path:
        return self.folder(step).rename(self.path / f"{_DAMAGED}{self.folder(step).name}-{uuid.uuid4().hex[:6]}")

    def clear_scratch(self) -> None:
        for folder in self.path.glob(f"{_SCRATCH}*"):
            remove_tree(folder)


class ObjectCheckpoints(_Checkpoints[ObjectPath]):
    def steps(self) -> list[int]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            named = super().steps()
            are_complete = pool.map(lambda step: (self.folder(step) / manifest.NAME).is_file(), named)
            return [step for step, is_complete in zip(named, are_complete, strict=True) if is_complete]

    def shard(self, step: int, writer: str, rank: int) -> ObjectPath:
        return (self.folder(step) if step else self.frozen) / f"rank-{rank:05d}-{writer}.safetensors"

    def publish(self, scratch: Place, content: manifest.Manifest, is_milestone: bool = False) -> ObjectPath:
        folder = self.folder(content.state.step)
        if is_milestone:
            (folder / MILESTONE).touch()
        (folder / manifest.NAME).swap(content.sealed(), None)
        return folder

    def publish_frozen(self, scratch: Place, names: Collection[str]) -> None:
        self.path.remove(path for path in self.frozen.files() if path.name not in names)

    def discard(self, scratch: Place) -> None:
        """The next pruning does it. A put whose answer was lost may have published it after all."""

    def adopt(self, checkpoint: Place) -> None:
        folder = self.path / checkpoint.name
        if (frozen := frozen_beside(checkpoint)).is_dir():
            _copy_files(frozen, self.frozen)
        _copy_files(checkpoint, folder, but={MILESTONE, manifest.NAME})
        (folder / manifest.NAME).swap((checkpoint / manifest.NAME).read_bytes(), None)

    def _remove(self, steps: Collection[int]) -> None:
        for step in steps:
            (self.folder(step) / manifest.NAME).unlink()
            self.path.remove(self.folder(step).glob(f"{_DAMAGED}*"))
        self.clear_scratch()

    def set_aside(self, step: int) -> ObjectPath:
        """The shards stay where they are, since no later save has their names."""
        path = self.folder(step) / manifest.NAME
        copy_file(path, aside := path.with_name(f"{_DAMAGED}{uuid.uuid4().hex[:6]}-{path.name}"))
        path.unlink()
        return aside

    def clear_scratch(self) -> None:
        for step in {*super().steps()} - {*self.steps()}:
            found = self.folder(step).files()
            if not any(path.name.startswith(_DAMAGED) for path in found):
                self.path.remove(found)
        self.path.abort_uploads()


CheckpointDir = DiskCheckpoints | ObjectCheckpoints


def _copy_files(source: Place, target: Place, but: Collection[str] = ()) -> None:
    names = [path.name for path in source.iterdir() if path.name not in but]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(lambda name: copy_file(source / name, target / name), names))
