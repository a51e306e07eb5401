"""What a file holds, going by its name."""

from enum import Enum
from pathlib import Path

from meshwright.errors import InputError

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}


class Format(Enum):
    TEXT = "text"
    JSON = "JSON"
    PARQUET = "Parquet"
    NPY = ".npy"
    MEGATRON = ".bin/.idx"

    @property
    def holds_ids(self) -> bool:
        return self in (Format.NPY, Format.MEGATRON)


_READ = {
    ".json .jsonl .ndjson .jsonlines .ldjson .jl": Format.JSON,
    ".parquet .parq .pq": Format.PARQUET,
    ".npy": Format.NPY,
    ".bin .idx": Format.MEGATRON,
}
_REFUSED = {
    ".csv .tsv .xlsx .xls .arrow .feather": "is a table in another format. Save it as Parquet or JSON Lines",
    ".bz2 .xz .lz4 .zip .tar .tgz .7z": "is an archive, or compressed with neither gzip nor zstd. Unpack it",
    ".npz .pt .pkl": "is a binary file. Save its token ids as a 1-D .npy",
    ".pdf .doc .docx .odt .rtf .epub": "is a formatted document. Save it as plain text",
}
_FORMATS = {suffix: found for suffixes, found in _READ.items() for suffix in suffixes.split()}
_REFUSALS = {suffix: reason for suffixes, reason in _REFUSED.items() for suffix in suffixes.split()}


def inner_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def format_of(path: Path) -> Format:
    suffix = inner_suffix(path)
    if reason := _REFUSALS.get(suffix):
        raise InputError(f"{path} {reason}, or leave it out with a glob such as 'corpus/**/*.jsonl'.")
    found = _FORMATS.get(suffix, Format.TEXT)
    if found.holds_ids and suffix != path.suffix.lower():
        raise InputError(f"{path} holds compressed token ids, which cannot be read in place. Unpack it.")
    return found
