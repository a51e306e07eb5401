"""The checkpoint that a job goes on from, in its own folder or its parent's, and what that stands in for."""

import json
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from meshwright.checkpoint.manifest import DamagedCheckpoint, Manifest, read_manifest
from meshwright.config.files import absolute, is_downloaded
from meshwright.config.settings import RunConfig
from meshwright.errors import InputError, StorageFault
from meshwright.models.presets import PRESETS
from meshwright.runlog.events import curve_begins_after, kept
from meshwright.runlog.folder import RunFolder
from meshwright.storage.files import Place, copy_tree, place, replace_file

_INHERITED_LINES = 2000


@dataclass(frozen=True)
class Saved:
    path: Place
    manifest: Manifest

    @classmethod
    def read(cls, path: Place) -> Self:
        return cls(path, read_manifest(path))

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path.parent.parent)

    @property
    def step(self) -> int:
        return self.manifest.state.step

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.manifest.state.settings

    def stands_in_for(self, name: str, section: str, key: str, is_complete: bool) -> bool:
        """Whether `name` is what the run was given as that setting, and is remote or no longer whole on disk."""
        earlier = str(self.settings[section].get(key))
        is_same = earlier in (name, absolute(name)) or earlier.endswith(f"/{Path(name)}")
        return is_same and name not in (*PRESETS, "bytes") and (is_downloaded(name) or not is_complete)


def newest_readable(folder: RunFolder) -> Place | None:
    """Its manifest is. The ranks find out about the shards."""
    fault = None
    for path in (folder.checkpoints.folder(step) for step in folder.checkpoints.steps()):
        try:
            read_manifest(path)
            return path
        except (DamagedCheckpoint, StorageFault) as error:
            fault = error if isinstance(error, StorageFault) else fault
    if fault:
        raise fault
    return None


def find_past(config: RunConfig, folder: RunFolder, pins: ExitStack) -> tuple[str | None, dict[str, Any]]:
    """The checkpoint's path, and the resolved settings of a branch. A parent's is pinned until `pins` closes."""
    run, recorded = config.run, folder.stored_settings().get("run", {})
    branch = {key: recorded.get(key) for key in ("branch_from", "branch_step")}
    is_same = _is_same_run(run.branch_from or "", branch["branch_from"])
    is_same = is_same and run.branch_step in (None, branch["branch_step"])
    if run.branch_from and not (is_same and folder.checkpoints.steps()) and not _has_work_of_its_own(folder):
        return _choose_parent(run.branch_from, run.branch_step, pins)
    if run.branch_from and not is_same:
        origin = "from the beginning" if not branch["branch_from"] else "from step {1} of {0}".format(*branch.values())
        raise InputError(
            f"run.dir={folder.path} already holds a run, {origin}. Give the branch a new run.dir, or leave "
            "run.branch_from out to resume this run."
        )
    path = newest_readable(folder)
    return str(path) if path else None, branch


def _has_work_of_its_own(folder: RunFolder) -> bool:
    """A branch that has only taken its parent's checkpoint, perhaps a damaged one, may still take another."""
    taken = folder.stored_settings().get("run", {}).get("branch_step")
    return bool({*folder.checkpoints.steps()} - {taken} or folder.last_step() or folder.model.exists())


def _is_same_run(given: str, recorded: str | None) -> bool:
    """Parent and branch may have moved together."""
    path, earlier = place(absolute(given)), place(recorded or "/")
    return path.resolve() == earlier.resolve() or (path.name == earlier.name and not earlier.exists())


def _choose_parent(path: str, step: int | None, pins: ExitStack) -> tuple[str, dict[str, Any]]:
    parent = RunFolder(place(absolute(path)))
    while True:
        chosen = parent.steps_to_try(step)[0]
        pins.enter_context(parent.checkpoints.pinned(chosen))
        # The parent may be training, and have pruned it just now.
        if chosen in parent.checkpoints.steps():
            return str(parent.checkpoints.folder(chosen)), {"branch_from": str(parent.path), "branch_step": chosen}


def begin_branch(config: RunConfig, folder: RunFolder, saved: Saved) -> None:
    """From here on the branch needs nothing of its parent. The checkpoint comes last, and so marks the rest as done."""
    if _has_work_of_its_own(folder):
        raise InputError(f"Another job has used run.dir={folder.path} while this one was starting. Choose another.")
    folder.checkpoints.prune(keep=0)
    replace_file(folder.settings, config.to_toml().encode())
    since = curve_begins_after([event for event in kept(saved.folder.read_events()) if event.step < saved.step])
    lines = deque((line for line in saved.folder.lineage() if since < line["step"] <= saved.step), _INHERITED_LINES)
    replace_file(folder.inherited.path, "".join(f"{json.dumps(line)}\n" for line in lines).encode())
    for name in ("tokenizers", "carried"):
        copy_tree(saved.folder.path / name, folder.path / name)
    folder.checkpoints.adopt(saved.path)
