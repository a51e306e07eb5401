"""Data in an object store. Token files are read in place, and text is downloaded to be tokenized."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from meshwright.storage.cache import fetch
from meshwright.storage.files import Place, common_folder
from meshwright.storage.objects import ObjectPath, ObjectStat


def matching_objects(source: ObjectPath) -> list[Place]:
    """The files of an object, a folder, a glob or a Megatron prefix, by the rules that hold on a disk."""
    if source.is_file():
        return [source]
    globs = [at for at, part in enumerate(source.parts) if re.search(r"[*?\[]", part)]
    # What exists is taken as it is written, such as `run [1]/`.
    for at in (len(source.parts), *reversed(globs)):
        top = ObjectPath(source.root, source.parts[:at])
        found: list[Place] = [path for path in top.files() if _matches(path.parts[at:], source.parts[at:])]
        if found and not all("Dataset_indices/" in str(path) for path in found):
            return found
    # Megatron keeps its caches in a folder with the name of the pair.
    index = source.with_name(f"{source.name}.idx")
    return [] if source.suffix == ".idx" or not source.parts else matching_objects(index)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern names the file or a folder above it. Only a dot in the pattern finds what is hidden."""
    if not pattern:
        return not any(part.startswith(".") for part in parts)
    if not parts or (parts[0].startswith(".") and not pattern[0].startswith(".")):
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def listed(files: Sequence[Place]) -> dict[Place, ObjectStat]:
    """All that lies in the folders of those that are objects, at a request for a thousand."""
    folders = dict.fromkeys(file.parent for file in files if isinstance(file, ObjectPath))
    return {path: stat for folder in folders for path, stat in folder.entries().items() if stat}


def on_this_machine(files: Sequence[Place], cache: Path) -> list[Path]:
    """Files on a disk stay where they are, and objects are downloaded once."""
    stats = listed(files)
    copies: dict[Place, Path] = {}
    objects = [file for file in dict.fromkeys(files) if isinstance(file, ObjectPath)]
    for root in {file.root for file in objects}:
        own = [file for file in objects if file.root == root]
        top = common_folder(own)
        assert isinstance(top, ObjectPath)
        copy = fetch(top, {file: stats.get(file) or file.stat() for file in own}, own, cache)
        copies |= {file: copy / file.relative_to(top) for file in own}
    return [file if isinstance(file, Path) else copies[file] for file in files]
