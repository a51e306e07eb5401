"""Which files a source names, in what order, and what each holds, going by its name."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path

from meshwright.config.data_sources import matching
from meshwright.data.read.remote import matching_objects
from meshwright.errors import InputError
from meshwright.storage.files import Place
from meshwright.storage.objects import ObjectPath, is_url

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}


class Format(Enum):
    TEXT = "text"
    JSON = "JSON"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    CSV = "CSV"
    IDS = "token"

    @property
    def holds_ids(self) -> bool:
        return self is Format.IDS


_READ = {
    ".json .jsonl .ndjson .jsonlines .ldjson .jl": Format.JSON,
    ".parquet .parq .pq": Format.PARQUET,
    ".arrow .arrows .feather": Format.ARROW,
    ".csv .tsv": Format.CSV,
    ".npy .bin .idx .ds": Format.IDS,
}
_REFUSED = {
    ".xlsx .xls .orc .avro .mds": "is a table in another format. Save it as Parquet, CSV or JSON Lines",
    ".bz2 .xz .lz4 .zip .tar .tgz .7z": "is an archive, or compressed with neither gzip nor zstd. Unpack it",
    ".npz .pt .pkl": "is a binary file. Save its token ids as a 1-D .npy",
    ".pdf .doc .docx .odt .rtf .epub": "is a formatted document. Save it as plain text",
}
_FORMATS = {suffix: found for suffixes, found in _READ.items() for suffix in suffixes.split()}
_REFUSALS = {suffix: reason for suffixes, reason in _REFUSED.items() for suffix in suffixes.split()}


def inner_suffix(path: Place) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def refuse_lfs_pointer(path: Place, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise InputError(f"{path} is a pointer of Git LFS. Fetch the file with `git lfs pull`.")


def known_format(path: Place) -> Format | None:
    """None for text, and for what is refused."""
    return _FORMATS.get(inner_suffix(path))


def format_of(path: Place) -> Format:
    suffix = inner_suffix(path)
    if reason := _REFUSALS.get(suffix):
        raise InputError(f"{path} {reason}, or leave it out with a glob such as 'corpus/**/*.jsonl'.")
    found = _FORMATS.get(suffix, Format.TEXT)
    if found.holds_ids and suffix != path.suffix.lower():
        raise InputError(f"{path} holds compressed token ids, which cannot be read in place. Unpack it.")
    return found


def find_files(source: str, apart_from: Path | None = None) -> list[Place]:
    """The files of a path or a glob, ordered by name, folder by folder, whatever the locale and the file system."""
    if not source.strip():
        raise InputError("The path of the data is empty. Give a file, a folder or a glob.")
    try:
        # Megatron names a pair by what precedes .bin and .idx, and keeps its caches in a folder of that name.
        roots = [] if is_url(source) else sorted(matching(source))
        if not is_url(source) and (not roots or any(matching(f"{source}/cache/*Dataset_indices"))):
            roots = sorted({*roots, *matching(f"{source}.idx")})
        visited: set[Path] = set()
        found = matching_objects(ObjectPath.parse(source)) if is_url(source) else []
        found += [file for root in roots for file in _walk(root, visited, apart_from and apart_from.resolve())]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not found:
        state = "holds no files, other than hidden ones" if roots else "does not exist and matches no files"
        raise InputError(f"{source} {state}. Give a file, a folder or a glob of text or of token ids.")
    return found


def origin_of(file: Place) -> Place:
    """The same for a file, a link to it, and its compressed twin."""
    real = file.resolve()
    return real.with_suffix("") if real.suffix.lower() in COMPRESSIONS else real


def note_on_repeats(files: Iterable[Place]) -> str | None:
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
