"""Patterns of file names."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path


def matching(pattern: str) -> Iterator[Path]:
    """What exists is taken as it is written, be it the whole path or a folder at its start, such as `run [1]/`."""
    path = Path(pattern).expanduser()
    known = next((part for part in (path, *path.parents) if os.path.lexists(part)), Path())
    if known == path:
        yield path
    else:
        yield from (known / name for name in glob.iglob(str(path.relative_to(known)), root_dir=known, recursive=True))  # noqa: PTH207
