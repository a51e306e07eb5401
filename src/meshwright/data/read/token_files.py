"""Token streams on disk, read through memory maps: .npy files, and Megatron's pairs.

Megatron's .bin holds the tokens end to end, and its .idx their type and each sequence's place.
"""

import bisect
import functools
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import InputError

Tokens = NDArray[np.integer[Any]]

# Each map holds a file descriptor, and a corpus may have more shards than a process has descriptors.
_MAX_OPEN_MAPS = 128
_HOW_TO_SAVE = "Save one 1-D array of integer token ids with numpy.save."


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: int
    dtype: str
    offset: int  # Of the first token, in bytes. The last token ends the file.
    index: Path | None = None  # The .idx of a Megatron pair.

    def map(self) -> Tokens:
        try:
            if self.path.stat().st_size != self.offset + self.tokens * np.dtype(self.dtype).itemsize:
                raise InputError(f"{self.path} changed while in use: it no longer has {self.tokens} tokens.")
            if not self.tokens:  # An empty file cannot be mapped.
                return np.empty(0, self.dtype)
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.tokens))
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error


class ShardReader:
    """Random access to the concatenation of shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]

    @functools.lru_cache(_MAX_OPEN_MAPS)  # noqa: B019  # One limit for the readers of all sources together.
    def _map(self, index: int) -> Tokens:
        return self._shards[index].map()

    def read_into(self, out: NDArray[np.int64], start: int) -> None:
        while len(out):
            index = bisect.bisect_right(self._starts, start) - 1
            part = self._map(index)[start - self._starts[index] :][: len(out)]
            out[: len(part)] = part
            out, start = out[len(part) :], start + len(part)


def npy_shard(path: Path) -> Shard:
    try:
        # Unlike numpy.load, this has no path that unpickles or unzips.
        array = np.lib.format.open_memmap(path, mode="r")
        extra_bytes = path.stat().st_size - array.offset - array.nbytes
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
    return Shard(path.absolute(), len(array), array.dtype.str, array.offset)


# Magic, version, type of the tokens, sequences, and document boundaries. Then come an int32 length and an int64 byte
# offset for each sequence, and an int64 for each boundary.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
CHUNK_SEQUENCES = 2**20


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
        size, listed = tokens.stat().st_size, 0
        if sequences:
            listed = int(_spans(index, dtype, sequences, range(sequences - 1, sequences))[1][0])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if size != listed:
        raise InputError(f"{tokens} has {size:,} bytes, and {index.name} lists {listed:,}. Copy the pair again.")
    return Shard(tokens.absolute(), size // np.dtype(dtype).itemsize, dtype, offset=0, index=index.absolute())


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
