"""Token streams on disk: .npy files, and Megatron's pairs.

Megatron's .bin holds the tokens end to end, and its .idx their type and each sequence's place.
"""

import bisect
import itertools
import os
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import DataChanged, InputError
from meshwright.retries import retried

Tokens = NDArray[np.integer[Any]]

_HOW_TO_SAVE = "Save one 1-D array of integer token ids with numpy.save."


class Stamp(NamedTuple):
    """What any edit or replacement of a file changes, even one that puts the time of modification back."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        attributes = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, attributes)

    @retried
    def check(self, path: Path) -> None:
        try:
            now = Stamp.of(path.stat())
            # chmod, chown and a backup's hard link also move the time of change.
            is_explained = now.inode == self.inode and now.attributes != self.attributes
            if now[:2] != self[:2] or (now.changed_ns != self.changed_ns and not is_explained):
                raise DataChanged(f"{path} changed while in use.")
        except FileNotFoundError:
            raise DataChanged(f"{path} was removed while in use.") from None


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: int
    dtype: str
    offset: int  # Of the first token, in bytes. The last token ends the file.
    stamp: Stamp
    index: Path | None = None  # The .idx of a Megatron pair.

    @retried
    def read(self, spans: Sequence[range]) -> list[Tokens]:
        """Not through a memory map, where a storage error or a truncation would be a SIGBUS that names nothing."""
        size = np.dtype(self.dtype).itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                parts = [os.pread(file.fileno(), size * len(span), self.offset + size * span.start) for span in spans]
        except OSError as error:
            self.stamp.check(self.path)
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        # Afterwards, so that no token of an edit gets through.
        self.stamp.check(self.path)
        if [len(part) for part in parts] != [size * len(span) for span in spans]:
            raise DataChanged(f"{self.path} changed while in use: it no longer has {self.tokens} tokens.")
        return [np.frombuffer(part, self.dtype) for part in parts]


class ShardReader:
    """Random access to the concatenation of shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]

    def read_into(self, rows: NDArray[np.int64], starts: Sequence[int]) -> None:
        wanted: dict[int, list[tuple[range, NDArray[np.int64]]]] = defaultdict(list)
        for out, start in zip(rows, starts, strict=True):
            while len(out):
                index = bisect.bisect_right(self._starts, start) - 1
                span = range(start - self._starts[index], self._shards[index].tokens)[: len(out)]
                wanted[index].append((span, out[: len(span)]))
                out, start = out[len(span) :], start + len(span)
        for index, pieces in wanted.items():
            for (_, out), tokens in zip(pieces, self._shards[index].read([span for span, _ in pieces]), strict=True):
                out[:] = tokens


@retried
def npy_shard(path: Path) -> Shard:
    try:
        stamp = Stamp.of(path.stat())
        # Unlike numpy.load, this has no path that unpickles or unzips.
        array = np.lib.format.open_memmap(path, mode="r")
        extra_bytes = stamp.size - array.offset - array.nbytes
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a complete .npy file of numbers ({error}). {_HOW_TO_SAVE}") from error
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype} values. {_HOW_TO_SAVE}")
    if array.ndim != 1:
        raise InputError(f"{path} has shape {array.shape}. Flatten it with array.reshape(-1) and save it again.")
    if extra_bytes:
        raise InputError(f"{path} has {extra_bytes} more bytes after its array. {_HOW_TO_SAVE}")
    return Shard(path.absolute(), len(array), array.dtype.str, array.offset, stamp)


# Magic, version, type of the tokens, sequences, and document boundaries. Then come an int32 length and an int64 byte
# offset for each sequence, and an int64 for each boundary.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
CHUNK_SEQUENCES = 2**20


@retried
def megatron_shard(path: Path) -> Shard:
    """From either file of a pair."""
    tokens, index = _beside(path, ".bin"), _beside(path, ".idx")
    if not index.exists():
        raise InputError(
            f"{path} has no {index.name} beside it, so the type of its tokens is unknown. Add Megatron's index, "
            "or save bare ids as .npy: numpy.save('ids.npy', numpy.memmap(FILE, DTYPE, 'r'))."
        )
    try:
        dtype, sequences = _read_header(index)
        stamp, listed = Stamp.of(tokens.stat()), 0
        if sequences:
            listed = int(_spans(index, dtype, sequences, range(sequences - 1, sequences))[1][0])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if stamp.size != listed:
        raise InputError(f"{tokens} has {stamp.size:,} bytes, and {index.name} lists {listed:,}. Copy the pair again.")
    return Shard(tokens.absolute(), listed // np.dtype(dtype).itemsize, dtype, 0, stamp, index.absolute())


def check_sequences(index: Path) -> None:
    """The .bin is read as one stream, which is right only if its sequences follow each other without a gap."""
    (dtype, sequences), end = _read_header(index), 0
    for first in range(0, sequences, CHUNK_SEQUENCES):
        starts, ends = _spans(index, dtype, sequences, range(first, min(first + CHUNK_SEQUENCES, sequences)))
        if (wrong := (starts != np.append(end, ends[:-1])) | (ends < starts)).any():
            raise InputError(
                f"{index} is damaged: sequence {first + wrong.argmax()} does not follow the one before it. "
                "Copy or build the pair again."
            )
        end = ends[-1]


def _beside(path: Path, suffix: str) -> Path:
    spellings = [path.with_suffix(case) for case in (suffix, suffix.upper(), suffix.title())]
    return path if path.suffix.lower() == suffix else next(filter(Path.exists, spellings), spellings[0])


def _read_header(index: Path) -> tuple[str, int]:
    with index.open("rb") as file:
        magic, version, code, sequences, boundaries = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if (magic, version) != (_MAGIC, 1):
        raise InputError(f"{index} is not a Megatron index of version 1, as megatron-core's builder writes them.")
    if code not in _INTEGER_TYPES:
        raise InputError(f"{index} gives its tokens the type code {code}, which is no integer type. Build it again.")
    size, expected = index.stat().st_size, _HEADER.size + 12 * sequences + 8 * boundaries
    if size != expected:
        state = "is multimodal, and only text is read" if size == expected + sequences else "is cut short or damaged"
        raise InputError(f"{index} {state}: it has {size:,} bytes, and {sequences:,} sequences need {expected:,}.")
    return _INTEGER_TYPES[code], sequences


def _spans(index: Path, dtype: str, sequences: int, chosen: range) -> tuple[Tokens, Tokens]:
    """The bytes of the .bin at which the chosen sequences start and end."""
    lengths = np.fromfile(index, "<i4", len(chosen), offset=_HEADER.size + 4 * chosen.start)
    starts = np.fromfile(index, "<i8", len(chosen), offset=_HEADER.size + 4 * sequences + 8 * chosen.start)
    return starts, starts + lengths.astype(np.int64) * np.dtype(dtype).itemsize
