"""Which files a source names, and in what order."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from meshwright.data.formats import COMPRESSIONS
from meshwright.errors import InputError
from meshwright.spec.globs import matching


def find_files(source: str, apart_from: Path | None = None) -> list[Path]:
    """The files of a path or a glob, ordered by name, folder by folder, whatever the locale and the file system."""
    if not source.strip():
        raise InputError("The path of the data is empty. Give a file, a folder or a glob.")
    try:
        # Megatron names a pair by what precedes .bin and .idx.
        roots = sorted(matching(source)) or sorted(matching(f"{source}.idx"))
        visited: set[Path] = set()
        found = [file for root in roots for file in _walk(root, visited, apart_from and apart_from.resolve())]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not found:
        state = "holds no files, other than hidden ones" if roots else "does not exist and matches no files"
        raise InputError(f"{source} {state}. Give a file, a folder or a glob of text or of token ids.")
    return found


def origin_of(file: Path) -> Path:
    """The same for a file, a link to it, and its compressed twin."""
    real = file.resolve()
    return real.with_suffix("") if real.suffix.lower() in COMPRESSIONS else real


def note_on_repeats(files: Iterable[Path]) -> str | None:
    repeated = [origin for origin, count in Counter(map(origin_of, files)).items() if count > 1]
    if not repeated:
        return None
    return (
        f"{len(repeated):,} file(s) are read more than once, by name, through a link or compressed, "
        f"such as {repeated[0]}."
    )


def _walk(path: Path, visited: set[Path], apart_from: Path | None) -> Iterator[Path]:
    # A `**` glob matches a folder and its files, and a link may lead back to a parent.
    is_folder = os.path.isdir(path)  # noqa: PTH112
    identity = path.resolve() if is_folder else path.parent.resolve() / path.name
    if identity in visited or apart_from in (identity, identity.parent):
        return
    visited.add(identity)
    if is_folder:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, visited, apart_from)
    elif path.is_file():
        yield path
    else:
        raise InputError(f"{path} is a broken link, a pipe or a device. Replace it with a regular file.")
