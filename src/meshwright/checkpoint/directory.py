"""A run's `checkpoints/` folder. A checkpoint gets its name in one rename, when it is complete, and loses it so too."""

import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from meshwright.checkpoint import manifest
from meshwright.storage import durable_file, sync

_COMPLETE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_SCRATCH = ".scratch-"
_PRUNED = "pruned"


@dataclass(frozen=True)
class CheckpointDir:
    path: Path

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (entry.name for entry in self.path.iterdir()) if self.path.is_dir() else ()
        return sorted((int(match[1]) for name in names if (match := _COMPLETE.fullmatch(name))), reverse=True)

    def scratch(self, step: int, writer: str) -> Path:
        """Where a save is written. `writer` keeps a rank that outlived its attempt out of the next attempt's save."""
        return self.path / f"{_SCRATCH}{step}-{writer}"

    def publish(self, scratch: Path, content: manifest.Manifest) -> Path:
        """The shards in `scratch` must have been synced."""
        sync(scratch)
        with durable_file(scratch / manifest.NAME) as file:
            file.write(manifest.seal(content.model_dump(exclude=set() if content.module else {"module"})))
        sync(scratch)
        # This fails if the name is taken, so a save never touches an older one.
        folder = scratch.rename(self.folder(content.state.step))
        sync(self.path)
        sync(self.path.parent)
        return folder

    def prune(self, keep: int) -> None:
        """Call it only after a publication, so that the newest checkpoint is known to be good."""
        for step in self.steps()[keep:]:
            self.folder(step).rename(self.scratch(step, _PRUNED))
        # These include what an earlier call failed to remove.
        if unlisted := sorted(self.path.glob(f"{_SCRATCH}*-{_PRUNED}")):
            # Or else a power cut could bring back the name of a folder that has lost files.
            sync(self.path)
        for folder in unlisted:
            # A link leads to another run's checkpoint, which is not ours to remove.
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)

    def set_aside(self, step: int) -> Path:
        """Free a damaged checkpoint's name. Nothing is deleted: the fault may have been the storage's, and passing."""
        return self.folder(step).rename(self.path / f"damaged-{self.folder(step).name}-{uuid.uuid4().hex[:6]}")

    def clear_scratch(self) -> None:
        for folder in self.path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(folder, ignore_errors=True)
