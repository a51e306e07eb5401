"""Megatron's pairs: the .bin holds the tokens end to end, and the .idx their type and each sequence's place."""

import struct

import numpy as np

from meshwright.data.read.shards import Shard, Stamp, Tokens
from meshwright.errors import InputError
from meshwright.storage.files import Place, read_ranges

# Magic, version, type of the tokens, sequences, and document boundaries. Then come an int32 length and an int64 byte
# offset for each sequence, and an int64 for each boundary.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
INTEGER_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
CHUNK_SEQUENCES = 2**20


def megatron_shard(path: Place) -> Shard:
    """From either file of a pair."""
    tokens, index = beside(path, ".bin"), beside(path, ".idx")
    dtype, sequences = _read_header(index)
    stamp, listed = Stamp.of(tokens.stat()), 0
    if sequences:
        listed = int(_spans(index, dtype, sequences, range(sequences - 1, sequences))[1][0])
    if stamp.size != listed:
        raise InputError(f"{tokens} has {stamp.size:,} bytes, and {index.name} lists {listed:,}. Copy the pair again.")
    return Shard(tokens.absolute(), listed // np.dtype(dtype).itemsize, dtype, 0, stamp, index.absolute())


def check_sequences(index: Place, most_chunks: int | None = None) -> None:
    """The .bin is read as one stream, which is right only if its sequences follow each other without a gap."""
    (dtype, sequences), end = _read_header(index), 0
    for first in range(0, sequences, CHUNK_SEQUENCES)[:most_chunks]:
        starts, ends = _spans(index, dtype, sequences, range(first, min(first + CHUNK_SEQUENCES, sequences)))
        if (wrong := (starts != np.append(end, ends[:-1])) | (ends < starts)).any():
            raise InputError(
                f"{index} is damaged: sequence {first + wrong.argmax()} does not follow the one before it. "
                "Copy or build the pair again."
            )
        end = ends[-1]


def beside(path: Place, suffix: str) -> Place:
    spellings = [path.with_suffix(case) for case in (suffix, suffix.upper(), suffix.title())]
    return path if path.suffix.lower() == suffix else next((each for each in spellings if each.is_file()), spellings[0])


def _read_header(index: Place) -> tuple[str, int]:
    with index.open("rb", buffering=0) as file:
        magic, version, code, sequences, boundaries = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if (magic, version) != (_MAGIC, 1):
        raise InputError(f"{index} is not a Megatron index of version 1, as megatron-core's builder writes them.")
    if code not in INTEGER_TYPES:
        raise InputError(f"{index} gives its tokens the type code {code}, which is no integer type. Build it again.")
    size, expected = index.stat().st_size, _HEADER.size + 12 * sequences + 8 * boundaries
    if size != expected:
        state = "is multimodal, and only text is read" if size == expected + sequences else "is cut short or damaged"
        raise InputError(f"{index} {state}: it has {size:,} bytes, and {sequences:,} sequences need {expected:,}.")
    return INTEGER_TYPES[code], sequences


def _spans(index: Place, dtype: str, sequences: int, chosen: range) -> tuple[Tokens, Tokens]:
    """The bytes of the .bin at which the chosen sequences start and end."""
    tables = (_HEADER.size, 4), (_HEADER.size + 4 * sequences, 8)
    raw = read_ranges(index, [range(at + size * chosen.start, at + size * chosen.stop) for at, size in tables])
    lengths, starts = np.frombuffer(raw[0], "<i4"), np.frombuffer(raw[1], "<i8")
    return starts, starts + lengths.astype(np.int64) * np.dtype(dtype).itemsize
