"""A run's `checkpoints/` folder. A checkpoint gets its name in one rename, when it is complete, and loses it so too."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from meshwright.checkpoint import manifest
from meshwright.retries import retried
from meshwright.storage.files import durable_file, kept_fresh, sync

MILESTONE = "KEEP"
"""A checkpoint with a file of this name is never pruned."""
FROZEN = "frozen"
_COMPLETE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_SCRATCH, _PIN = ".scratch-", ".pin-"
_PRUNED = "pruned"
# Long enough for the clocks of two hosts to differ.
_PIN_LASTS_S = 600.0


def frozen_beside(checkpoint: Path) -> Path:
    """The folder of its frozen weights. A checkpoint may be a link to another run's."""
    return (checkpoint.resolve().parent / FROZEN).resolve()


@dataclass(frozen=True)
class CheckpointDir:
    path: Path

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    @property
    def frozen(self) -> Path:
        return self.path / FROZEN

    @retried
    def steps(self) -> list[int]:
        """Newest first."""
        names = (entry.name for entry in self.path.iterdir()) if self.path.is_dir() else ()
        return sorted((int(match[1]) for name in names if (match := _COMPLETE.fullmatch(name))), reverse=True)

    def scratch(self, step: int, writer: str) -> Path:
        """Where a save is written. `writer` keeps a rank that outlived its attempt out of the next attempt's save."""
        return self.path / f"{_SCRATCH}{step}-{writer}"

    @retried
    def publish(self, scratch: Path, content: manifest.Manifest, is_milestone: bool = False) -> Path:
        """The shards in `scratch` must have been synced. A retry goes on from where the last try came."""
        folder = self.folder(content.state.step)
        if scratch.exists() or not folder.exists():
            if is_milestone:
                (scratch / MILESTONE).touch()
            (scratch / manifest.NAME).unlink(missing_ok=True)
            sync(scratch)
            absent = {key for key in ("module", "frozen", "muon", "lora") if not getattr(content, key)}
            with durable_file(scratch / manifest.NAME) as file:
                file.write(manifest.seal(content.model_dump(exclude=absent)))
            sync(scratch)
            # This fails if the name is taken, so a save never touches an older one.
            scratch.rename(folder)
        sync(self.path)
        sync(self.path.parent)
        return folder

    @retried
    def publish_frozen(self, scratch: Path) -> None:
        """Call it only while no checkpoint of this run refers to any earlier frozen weights."""
        if scratch.exists():
            sync(scratch)
            shutil.rmtree(self.frozen, ignore_errors=True)
            scratch.rename(self.frozen)
        sync(self.path)

    @retried
    def adopt(self, checkpoint: Path) -> None:
        """Take in another run's checkpoint, with its frozen weights."""
        if (frozen := frozen_beside(checkpoint)).is_dir():
            self.publish_frozen(self._linked(frozen))
        self._linked(checkpoint).rename(self.path / checkpoint.name)
        sync(self.path)

    def _linked(self, source: Path) -> Path:
        """A scratch copy, of hard links where both lie on one file system."""
        scratch = self.path / f"{_SCRATCH}adopted"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        for path in source.iterdir():
            if path.name != MILESTONE:
                try:
                    os.link(path, scratch / path.name)
                except OSError:
                    sync(shutil.copyfile(path, scratch / path.name))
        sync(scratch)
        return scratch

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
        for step in self.steps()[keep:]:
            if step not in spared and not (self.folder(step) / MILESTONE).exists() and not self._is_pinned(step):
                self.folder(step).rename(self.scratch(step, _PRUNED))
        # These include what an earlier call failed to remove.
        if unlisted := sorted(self.path.glob(f"{_SCRATCH}*-{_PRUNED}")):
            # Or else a power cut could bring back the name of a folder that has lost files.
            sync(self.path)
        for folder in unlisted:
            # A link leads to another run's checkpoint, which is not ours to remove.
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)

    def _is_pinned(self, step: int) -> bool:
        for pin in self.path.glob(f"{_PIN}{step}-*"):
            with suppress(FileNotFoundError):
                if time.time() - pin.stat().st_mtime < _PIN_LASTS_S:
                    return True
                pin.unlink()
        return False

    def set_aside(self, step: int) -> Path:
        """Free a damaged checkpoint's name. Nothing is deleted: the fault may have been the storage's, and passing."""
        return self.folder(step).rename(self.path / f"damaged-{self.folder(step).name}-{uuid.uuid4().hex[:6]}")

    def clear_scratch(self) -> None:
        for folder in self.path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(folder, ignore_errors=True)
