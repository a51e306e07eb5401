"""What one process can do with a run's checkpoints: list and verify them, and export one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from meshwright.checkpoint.manifest import DamagedCheckpoint
from meshwright.checkpoint.reader import Checkpoint
from meshwright.errors import InputError, RunError
from meshwright.notices import tell
from meshwright.spec.settings import WeightPrecision
from meshwright.trainer.run_folder import RunFolder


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


def saved_steps(folder: RunFolder) -> list[int]:
    """Newest first."""
    try:
        if folder.settings.exists() or folder.shelf.path.exists():
            return folder.shelf.steps()
    except OSError as error:
        raise InputError(f"Cannot read {folder.path}: {error.strerror}.") from error
    raise InputError(f"{folder.path} is not a run's folder: it has no run.toml and no checkpoints. Give the run.dir.")


def inspect_checkpoints(folder: RunFolder) -> list[Inspection]:
    """Oldest first."""
    inspections = []
    for step in reversed(saved_steps(folder)):
        path = folder.shelf.folder(step)
        try:
            checkpoint = _open(folder, step)
            checkpoint.verify()
        except InputError as error:
            # A running job may have pruned it meanwhile.
            if path.exists():
                damaged = isinstance(error, DamagedCheckpoint)
                inspections.append(Inspection(step, str(path), ok=False, damaged=damaged, error=str(error)))
        else:
            files, layout = checkpoint.manifest.files, checkpoint.manifest.state.settings["layout"]
            size = sum(file.size for file in files)
            inspections.append(Inspection(step, str(path), ok=True, bytes=size, files=len(files), layout=layout))
    return inspections


def export_checkpoint(folder: RunFolder, out: Path, step: int | None, precision: WeightPrecision | None) -> int:
    """Returns the step. Without one given, it is the newest whose weights are sound."""
    steps = saved_steps(folder)
    if not steps or step not in (None, *steps):
        wanted = "" if step is None else f" of step {step}"
        raise InputError(f"{folder.path} has no checkpoint{wanted}. It has: {', '.join(map(str, steps)) or 'none'}.")
    *earlier_choices, last_choice = steps if step is None else [step]
    for candidate in earlier_choices:
        try:
            return _export(folder, candidate, out, precision)
        except DamagedCheckpoint as error:
            tell(f"warning: {error} Trying the checkpoint before it.")
    return _export(folder, last_choice, out, precision)


def _open(folder: RunFolder, step: int) -> Checkpoint:
    checkpoint = Checkpoint(folder.shelf.folder(step))
    if (held := checkpoint.manifest.state.step) != step:
        raise DamagedCheckpoint(f"{checkpoint.folder} holds step {held}, not the step in its name.")
    return checkpoint


def _export(folder: RunFolder, step: int, out: Path, precision: WeightPrecision | None) -> int:
    import torch

    from meshwright.kernels.device import DTYPES
    from meshwright.model.export import write_description, write_weights

    checkpoint = _open(folder, step)
    state, model = checkpoint.manifest.state, checkpoint.model
    trained_in = state.settings["train"]["precision"]
    if (dtype := DTYPES.get(precision or trained_in)) is None:
        raise InputError(f"{checkpoint.folder} was trained in {trained_in!r}. Use --precision fp32 or bf16.")
    tokenizer = folder.tokenizer(state.data.tokenizer) if state.data.tokenizer else None
    if tokenizer and not tokenizer.is_dir():
        tell(f"warning: {tokenizer} is missing, so the export has no tokenizer.")
        tokenizer = None
    with _filled_or_left_alone(out):
        write_weights(out, model, lambda name, box: torch.from_numpy(checkpoint.read("weight", name, box)), dtype)
        write_description(out, state.config, state.generation_config, tokenizer, dtype)
    return step


@contextmanager
def _filled_or_left_alone(out: Path) -> Iterator[None]:
    try:
        existed = out.exists()
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty. Export to a new or empty folder.")
    except OSError as error:
        raise InputError(f"Cannot use {out}: {error.strerror}. Export to a new or empty folder.") from error
    try:
        yield
    except BaseException as error:
        for path in out.iterdir() if existed else [out]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if isinstance(error, OSError):
            raise RunError(f"Cannot write {out}: {error.strerror}.") from error
        raise
