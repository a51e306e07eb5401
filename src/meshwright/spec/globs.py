"""Patterns of file names."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path


def matching(pattern: str) -> Iterator[Path]:
    """What exists is taken as it is written, be it the whole path or a folder at its start, such as `run [1]/`."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111
    known = next((part for part in (path, *path.parents) if os.path.lexists(part)), Path())
    if known == path:
        yield path
    else:
        yield from _below(known, path.relative_to(known).parts)


def _below(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """glob's own `**` follows a link back to a parent until the path is too long, and two such links for ever."""
    if "**" not in parts:
        yield from (folder / name for name in glob.iglob(os.path.join(*parts), root_dir=folder))  # noqa: PTH118, PTH207
        return
    at, seen = parts.index("**"), set()
    for top in _below(folder, parts[:at]) if at else [folder]:
        for inner, names, _ in os.walk(top, followlinks=True):
            is_new = (real := os.path.realpath(inner)) not in seen
            seen.add(real)
            names[:] = sorted(name for name in names if is_new and not name.startswith("."))
            if is_new:
                yield from _below(Path(inner), parts[at + 1 :] or ["*"])
