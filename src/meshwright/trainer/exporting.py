"""`export`: a Hugging Face folder from one of a run's checkpoints, in one process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from meshwright.checkpoint.manifest import DamagedCheckpoint
from meshwright.checkpoint.reader import open_step
from meshwright.config.settings import WeightPrecision
from meshwright.errors import InputError, RunError
from meshwright.models.adapters import Lora, merged, peft_tensors, write_adapter
from meshwright.models.export import CARRIED_FILE, Contents, write_description, write_weights
from meshwright.models.export_folder import staged
from meshwright.models.source import transformers_origin
from meshwright.notices import tell
from meshwright.ops.device import DTYPES
from meshwright.retries import retried
from meshwright.runlog.folder import ADAPTER, RunFolder
from meshwright.spec.params import Stored
from meshwright.storage.cache import local_folder
from meshwright.storage.files import STAGING, Place
from meshwright.trainer.resume import read_checkpoint


def export_checkpoint(folder: RunFolder, out: Place, step: int | None, precision: WeightPrecision | None) -> int:
    """Returns the step. Without one given, it is the newest whose weights are sound."""
    tried: set[int] = set()
    while True:
        candidate, *others = [each for each in folder.steps_to_try(step) if each not in tried] or [min(tried)]
        try:
            with folder.checkpoints.pinned(candidate):
                return _export(folder, candidate, out, precision)
        except DamagedCheckpoint as error:
            # One that has gone was pruned before the pin was seen, or where none could be set.
            if folder.checkpoints.folder(candidate).exists():
                if not others:
                    raise
                tried.add(candidate)
                tell(f"warning: {error} Trying the checkpoint before it.")


@retried
def _export(folder: RunFolder, step: int, out: Place, precision: WeightPrecision | None) -> int:
    checkpoint = open_step(folder.checkpoints, step)
    state, module = checkpoint.manifest.state, checkpoint.manifest.module
    if checkpoint.model:
        contents = Contents(checkpoint.model.shapes, checkpoint.model.arrange().trained)
    else:
        assert module is not None
        groups = [Stored(**dict(group)) for group in module.stored]
        kept = folder.carried(module.carried) if module.carried else None
        if kept and not (kept / CARRIED_FILE).is_file():
            raise InputError(f"{kept / CARRIED_FILE} is missing. It holds the tensors that training did not change.")
        name, ignored = str(checkpoint.folder), state.settings["model"]["ignore_keys"]
        converts = any(group.converted for group in groups)
        origin = transformers_origin(state.config, name, ignored, f"{name} must be converted") if converts else None
        contents = Contents(checkpoint.manifest.shapes, groups, origin, local_folder(kept) if kept else None)
    contents = contents._replace(routing_bias=state.routing_bias)
    trained_in = state.settings["train"]["precision"]
    if (dtype := DTYPES.get(precision or trained_in)) is None:
        raise InputError(f"{checkpoint.folder} was trained in {trained_in!r}. Use --precision fp32 or bf16.")
    tokenizer = folder.tokenizer(state.data.tokenizer) if state.data.tokenizer else None
    if tokenizer and not tokenizer.is_dir():
        tell(f"warning: {tokenizer} is missing, so the export has no tokenizer.")
        tokenizer = None
    lora = Lora(**dict(checkpoint.manifest.lora)) if checkpoint.manifest.lora else None
    read = partial(read_checkpoint, checkpoint, "weight")
    with _new_or_empty(out), staged(out) as staging:
        if lora:
            (staging / ADAPTER).mkdir()
            write_adapter(staging / ADAPTER, lora, peft_tensors(lora, contents.shapes, read), state.settings["model"])
        write_weights(staging, contents, merged(lora, read), dtype)
        write_description(staging, state.config, state.generation_config, tokenizer, dtype)
    return step


@contextmanager
def _new_or_empty(out: Place) -> Iterator[None]:
    """Or left by an export that was killed."""
    try:
        existed = out.exists()
        out.mkdir(parents=True, exist_ok=True)
        if (out.is_file() or any(out.iterdir())) and not (out / STAGING).exists():
            raise InputError(f"{out} is not empty. Export to a new or empty folder.")
    except OSError as error:
        raise InputError(f"Cannot use {out}: {error.strerror}. Export to a new or empty folder.") from error
    try:
        yield
    except BaseException as error:
        if not existed and isinstance(out, Path):
            with suppress(OSError):
                out.rmdir()
        if isinstance(error, OSError):
            raise RunError(f"Cannot write {out}: {error.strerror}.") from error
        raise
