"""Putting an export into its folder, so that no reader can load a part of it, and the user's files stay."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.models.weight_files import INDEX_FILE, SINGLE_FILE
from meshwright.storage.files import STAGING, sync

# Nothing loads without these, so they go first and come last.
_KEYSTONES = (SINGLE_FILE, INDEX_FILE, "config.json")
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@contextmanager
def staged(folder: Path, stale: Collection[Path] = ()) -> Iterator[Path]:
    """Yields a folder to fill. Its files then replace the weights in `folder`, and those of the `stale` names."""
    staging = folder / STAGING
    staging.mkdir(exist_ok=True)
    for path in staging.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    try:
        yield staging
        names = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for name in names:
            sync(staging / name)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    first = [Path(name) for name in reversed(_KEYSTONES) if name != "config.json" or Path(name) in names]
    for name in (*first, *stale, *(Path(path.name) for path in folder.iterdir() if _SHARD.fullmatch(path.name))):
        (folder / name).unlink(missing_ok=True)
    sync(folder)
    for name in sorted(names, key=lambda name: (name.name in _KEYSTONES, name.name == "config.json")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    shutil.rmtree(staging)
    sync(folder)
