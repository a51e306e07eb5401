"""Putting an export into its folder, so that no reader can load a part of it, and the user's files stay."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.models.weight_files import INDEX_FILE, SINGLE_FILE
from meshwright.storage.files import STAGING, Place, files_under, marked_unfinished, sync
from meshwright.storage.objects import ObjectPath

# Nothing loads without these, so they go first and come last.
_KEYSTONES = (SINGLE_FILE, INDEX_FILE, "config.json")
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@contextmanager
def staged(folder: Place, stale: Collection[Path] = ()) -> Iterator[Place]:
    """Yields a folder to fill. Its files replace the weights in `folder`, and those of the `stale` names.

    In an object store that is `folder` itself, so the old ones go first, and the caller writes the keystones last.
    """
    if isinstance(folder, ObjectPath):
        with marked_unfinished(folder):
            _remove_weights(folder, stale)
            yield folder
        return
    staging = folder / STAGING
    staging.mkdir(exist_ok=True)
    for path in staging.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    try:
        yield staging
        names = files_under(staging)
        for name in names:
            sync(staging / name)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _remove_weights(folder, [*(name for name in names if name == Path("config.json")), *stale])
    sync(folder)
    for name in sorted(names, key=lambda name: (name.name in _KEYSTONES, name.name == "config.json")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    shutil.rmtree(staging)
    sync(folder)


def _remove_weights(folder: Place, stale: Collection[Path]) -> None:
    shards = [path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name)]
    for name in (INDEX_FILE, SINGLE_FILE, *map(str, stale), *shards):
        (folder / name).unlink(missing_ok=True)
