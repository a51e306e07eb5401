"""Which text files a source names, and in what order."""

import glob
from collections.abc import Iterator
from pathlib import Path

from meshwright.errors import InputError

_SELECT = "or select the text files with a glob such as 'corpus/**/*.txt'"
_REFUSED_SUFFIXES = {
    ".json .jsonl .ndjson .csv .tsv .parquet .arrow": "holds records. Write each document to a text file of its own",
    ".gz .zst .zstd .bz2 .xz .lz4 .zip .tar .tgz .7z": "is compressed or an archive. Unpack it",
    ".bin .idx .npz .pt .pkl": "is a binary file. Save token ids as one 1-D .npy and give that file alone",
    ".npy": "holds token ids. Give one .npy file alone, by its own path",
    ".pdf .doc .docx .odt .rtf .epub": "is a formatted document. Save it as plain text",
}
_REFUSALS = {suffix: reason for suffixes, reason in _REFUSED_SUFFIXES.items() for suffix in suffixes.split()}


def find_text_files(source: str) -> list[Path]:
    """The files of a path or a glob, ordered by name, folder by folder, whatever the locale and the file system."""
    path = Path(source).expanduser()
    try:
        roots = [path] if path.exists() else map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
        visited: set[Path] = set()
        found = [file for root in sorted(roots) for file in _walk(root, visited)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not found:
        state = "holds no files, other than hidden ones" if path.exists() else "does not exist and matches no files"
        raise InputError(f"{source} {state}. Give a text file, a folder or glob of text files, or a .npy of token ids.")
    for file in found:
        if reason := _REFUSALS.get(file.suffix.lower()):
            raise InputError(f"{file} is not plain text: it {reason}, {_SELECT}.")
    return found


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    # A `**` glob matches a folder and its files, and a link may lead back to a parent.
    is_folder = path.is_dir()
    identity = path.resolve() if is_folder else path.parent.resolve() / path.name
    if identity in visited:
        return
    visited.add(identity)
    if is_folder:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child, visited)
    elif path.is_file():
        yield path
    else:
        raise InputError(f"{path} is a broken link, a pipe or a device. Replace it with a regular file, {_SELECT}.")
