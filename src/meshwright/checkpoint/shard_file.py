"""One rank's safetensors file: fp32 tiles under global names, each with a checksum of its own."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.checkpoint.manifest import DamagedCheckpoint, FileRecord
from meshwright.retries import retried
from meshwright.spec.params import Box
from meshwright.storage import TensorHeader, durable_file, safetensors_header

Values = NDArray[np.float32]
TILE_SHAPE = (256, 512)
"""A reader on another layout reads and verifies whole tiles, so they are small both ways."""
_KEY = re.compile(r"(.+):(\w+)@(\d+),(\d+)")
_DIGITS = 16
_LENGTH_BYTES = 8
_ITEM_BYTES = 4
_MOST_TILE_ELEMENTS = 2**20
# The safetensors library's limit. Without it, one flipped bit in the length could have a whole shard read at once.
_LONGEST_HEADER = 10**8


class Piece(NamedTuple):
    kind: str
    name: str
    box: Box
    values: Values


class ShardWriter:
    """Writes whatever the pieces' arrays hold at the time, as often as it is asked."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._tiles = {
            f"{name}:{kind}@{tile.rows.start},{tile.columns.start}": values[tile.within(box)]
            for kind, name, box, values in pieces
            for tile in box.tiles(*_tile_shape(box))
        }
        self._blank = b"-" * (_DIGITS * len(self._tiles))
        headers = {key: TensorHeader(values.shape) for key, values in self._tiles.items()}
        self._header = safetensors_header(headers, checksums=self._blank.decode())

    def write(self, path: Path) -> FileRecord:
        checksums, scratch = [], np.empty(math.prod(TILE_SHAPE), dtype="<f4")
        with durable_file(path) as file:
            file.seek(len(self._header))
            for key, values in self._tiles.items():
                tile = scratch[: values.size]
                tile.reshape(values.shape)[...] = values
                # Such a checkpoint could never be trained from, and a good one would be pruned for it.
                if not np.isfinite(tile).all():
                    raise FloatingPointError(f"{key} is not finite")
                data = tile.data.cast("B")
                checksums.append(xxhash.xxh3_64_hexdigest(data))
                file.write(data)
            size, header = file.tell(), self._header.replace(self._blank, "".join(checksums).encode(), 1)
            file.seek(0)
            file.write(header)
        return FileRecord(name=path.name, size=size, header_checksum=xxhash.xxh3_64_hexdigest(header))


class Tile(NamedTuple):
    path: Path
    key: str
    box: Box
    offset: int
    checksum: str

    def read(self) -> Values:
        data = _read(self.path, self.offset, _ITEM_BYTES * self.box.size)
        if xxhash.xxh3_64_hexdigest(data) != self.checksum:
            raise DamagedCheckpoint(f"{self.path}: {self.key} does not match its checksum.")
        return np.frombuffer(data, dtype="<f4").reshape(self.box.shape)


@retried
def read_tiles(folder: Path, record: FileRecord) -> dict[tuple[str, str], list[Tile]]:
    """The file's tiles by kind and name, once its size and its header are found to be as they were written."""
    path = folder / record.name
    with _reading(path):
        size = path.stat().st_size
    if size != record.size:
        raise DamagedCheckpoint(f"{path} has {size} bytes, and {record.size} were written.")
    length = _LENGTH_BYTES + int.from_bytes(_read(path, 0, _LENGTH_BYTES), "little")
    header = _read(path, 0, length) if length <= min(size, _LONGEST_HEADER) else b""
    if xxhash.xxh3_64_hexdigest(header) != record.header_checksum:
        raise DamagedCheckpoint(f"{path}: the header does not match its checksum.")
    try:
        return _parse_header(path, header, size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path}: the header does not describe the file's tiles: {error!r}.") from error


def _parse_header(path: Path, header: bytes, size: int) -> dict[tuple[str, str], list[Tile]]:
    entries = json.loads(header[_LENGTH_BYTES:])
    checksums = entries.pop("__metadata__")["checksums"]
    if not isinstance(checksums, str) or len(checksums) != _DIGITS * len(entries):
        raise ValueError("not one checksum for each tile")
    tiles, offset = defaultdict(list), 0
    for number, (key, entry) in enumerate(entries.items()):
        match, (rows, columns) = _KEY.fullmatch(key), entry["shape"]
        if not (match and entry["dtype"] == "F32" and rows > 0 and 0 < columns <= _MOST_TILE_ELEMENTS // rows):
            raise ValueError(f"{key} is not a tile")
        name, kind, top, left = match.groups()
        box = Box(range(int(top), int(top) + rows), range(int(left), int(left) + columns))
        if entry["data_offsets"] != [offset, offset + _ITEM_BYTES * box.size]:
            raise ValueError(f"{key} does not follow the tile before it")
        checksum = checksums[number * _DIGITS : (number + 1) * _DIGITS]
        tiles[kind, name].append(Tile(path, key, box, len(header) + offset, checksum))
        offset += _ITEM_BYTES * box.size
    if len(header) + offset != size:
        raise ValueError("the tiles do not end where the file does")
    return dict(tiles)


@retried
def _read(path: Path, offset: int, size: int) -> bytes:
    with _reading(path), path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), size, offset)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DamagedCheckpoint(f"{path} cannot be read: {error.strerror}.") from error


def _tile_shape(box: Box) -> tuple[int, int]:
    """A row that is longer than a whole tile, as an expert's is, is cut by itself."""
    return (1, math.prod(TILE_SHAPE)) if len(box.columns) > math.prod(TILE_SHAPE) else TILE_SHAPE
