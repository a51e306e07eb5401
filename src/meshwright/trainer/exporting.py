"""`export`: a Hugging Face folder from one of a run's checkpoints, in one process."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.checkpoint.manifest import DamagedCheckpoint
from meshwright.checkpoint.reader import open_step
from meshwright.config.settings import WeightPrecision
from meshwright.errors import InputError, RunError
from meshwright.models.source import transformers_origin
from meshwright.notices import tell
from meshwright.runlog.folder import RunFolder
from meshwright.spec.params import Stored


def export_checkpoint(folder: RunFolder, out: Path, step: int | None, precision: WeightPrecision | None) -> int:
    """Returns the step. Without one given, it is the newest whose weights are sound."""
    steps = folder.saved_steps()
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


def _export(folder: RunFolder, step: int, out: Path, precision: WeightPrecision | None) -> int:
    import torch

    from meshwright.models.export import CARRIED_FILE, Contents, write_description, write_weights
    from meshwright.ops.device import DTYPES

    checkpoint = open_step(folder.checkpoints, step)
    state, module = checkpoint.manifest.state, checkpoint.manifest.module
    if checkpoint.model:
        contents = Contents(checkpoint.model.shapes, checkpoint.model.arrange().trained)
    else:
        assert module is not None
        groups = [Stored(group.params, group.tensors, group.converted) for group in module.stored]
        carried = folder.carried(module.carried) if module.carried else None
        if carried and not (carried / CARRIED_FILE).is_file():
            raise InputError(f"{carried / CARRIED_FILE} is missing. It holds the tensors that training did not change.")
        name, ignored = str(checkpoint.folder), state.settings["model"]["ignore_keys"]
        converts = any(group.converted for group in groups)
        origin = transformers_origin(state.config, name, ignored, f"{name} must be converted") if converts else None
        contents = Contents(checkpoint.manifest.shapes, groups, origin, carried)
    trained_in = state.settings["train"]["precision"]
    if (dtype := DTYPES.get(precision or trained_in)) is None:
        raise InputError(f"{checkpoint.folder} was trained in {trained_in!r}. Use --precision fp32 or bf16.")
    tokenizer = folder.tokenizer(state.data.tokenizer) if state.data.tokenizer else None
    if tokenizer and not tokenizer.is_dir():
        tell(f"warning: {tokenizer} is missing, so the export has no tokenizer.")
        tokenizer = None
    with _filled_or_left_alone(out):
        write_weights(out, contents, lambda name, box: torch.from_numpy(checkpoint.read("weight", name, box)), dtype)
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
