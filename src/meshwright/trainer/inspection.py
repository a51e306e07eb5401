"""`inspect`: list a run's checkpoints and verify every byte, in one process."""

from dataclasses import dataclass

from meshwright.checkpoint.manifest import DamagedCheckpoint
from meshwright.checkpoint.reader import open_step
from meshwright.errors import InputError, StorageFault
from meshwright.runlog.folder import RunFolder


@dataclass(frozen=True)
class Inspection:
    step: int
    path: str
    ok: bool
    damaged: bool = False
    """One that is neither ok nor damaged needs a newer Meshwright."""
    bytes: int | None = None
    files: int | None = None
    layout: dict[str, object] | None = None
    error: str | None = None


def inspect_checkpoints(folder: RunFolder) -> list[Inspection]:
    """Oldest first."""
    inspections = []
    for step in reversed(folder.saved_steps()):
        path = folder.checkpoints.folder(step)
        try:
            checkpoint = open_step(folder.checkpoints, step)
            checkpoint.verify()
        except (InputError, StorageFault) as error:
            # A running job may have pruned it meanwhile.
            if path.exists():
                damaged = isinstance(error, DamagedCheckpoint | StorageFault)
                inspections.append(Inspection(step, str(path), ok=False, damaged=damaged, error=str(error)))
        else:
            files, layout = checkpoint.manifest.files, checkpoint.manifest.state.settings["layout"]
            size = sum(file.size for file in files)
            inspections.append(Inspection(step, str(path), ok=True, bytes=size, files=len(files), layout=layout))
    return inspections
