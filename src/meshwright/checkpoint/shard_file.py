"""One rank's safetensors file: tiles under global names, each with a checksum of its own."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.checkpoint.manifest import DamagedCheckpoint, FileRecord, unreadable
from meshwright.retries import retried
from meshwright.spec.params import Box
from meshwright.storage.files import Place, Readable, durable_file, read_ranges
from meshwright.storage.safetensors import FLOAT_TYPES, TensorHeader, safetensors_header

Values = NDArray[np.float32]
TILE_SHAPE = (256, 512)
"""A reader on another layout reads and verifies whole tiles, so they are small both ways."""
_KEY = re.compile(r"(.+):(\w+)@(\d+),(\d+)")
_DIGITS = 16
_LENGTH_BYTES = 8
_ITEM_BYTES = {name: size for size, name in FLOAT_TYPES.items()}
MOST_TILE_ELEMENTS = 2**20
# The safetensors library's limit. Without it, one flipped bit in the length could have a whole shard read at once.
_LONGEST_HEADER = 10**8


class Piece(NamedTuple):
    kind: str
    name: str
    box: Box
    values: Values


def tile_key(kind: str, name: str, tile: Box) -> str:
    return f"{name}:{kind}@{tile.rows.start},{tile.columns.start}"


class TileFile:
    """A shard's layout, into which the tiles' bytes are streamed."""

    def __init__(self, headers: Mapping[str, TensorHeader]) -> None:
        self._blank = b"-" * (_DIGITS * len(headers))
        self._header = safetensors_header(headers, checksums=self._blank.decode())
        self.header_bytes = len(self._header)
        self.size = self.header_bytes + sum(header.size for header in headers.values())

    def header(self, contents: Iterable[memoryview]) -> bytes:
        checksums = "".join(map(xxhash.xxh3_64_hexdigest, contents))
        return self._header.replace(self._blank, checksums.encode(), 1)

    def record(self, name: str, header: bytes) -> FileRecord:
        return FileRecord(name=name, size=self.size, header_checksum=xxhash.xxh3_64_hexdigest(header))

    def write(self, path: Place, contents: Callable[[], Iterable[memoryview]]) -> FileRecord:
        """Into a folder of the run's `checkpoints/`, which it makes. An upload cannot go back, and so reads twice."""
        # Not the run's folder too: one that was removed must stay so.
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(exist_ok=True)
        if isinstance(path, Path):
            path.unlink(missing_ok=True)
        with durable_file(path, self.size) as file:
            first = self._header if file.seekable() else self.header(contents())
            file.write(first)
            header = self.header(_passing_through(contents(), file))
            if header != first:
                file.seek(0)
                file.write(header)
        return self.record(path.name, header)


def _passing_through(contents: Iterable[memoryview], file: BinaryIO) -> Iterator[memoryview]:
    for data in contents:
        file.write(data)
        yield data


class ShardWriter:
    """Writes whatever the pieces' arrays hold at the time, as often as it is asked."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._tiles = {
            tile_key(kind, name, tile): values[tile.within(box)]
            for kind, name, box, values in pieces
            for tile in box.tiles(*tile_shape(box))
        }
        self._file = TileFile({key: TensorHeader(values.shape) for key, values in self._tiles.items()})

    def write(self, path: Place) -> FileRecord:
        return self._file.write(path, self._contents)

    def _contents(self) -> Iterator[memoryview]:
        scratch = np.empty(math.prod(TILE_SHAPE), dtype="<f4")
        for key, values in self._tiles.items():
            tile = scratch[: values.size]
            tile.reshape(values.shape)[...] = values
            # Such a checkpoint could never be trained from, and a good one would be pruned for it.
            if not np.isfinite(tile).all():
                raise FloatingPointError(f"{key} is not finite")
            yield tile.data.cast("B")


class Tile(NamedTuple):
    path: Path | Readable
    key: str
    box: Box
    offset: int
    checksum: str
    item_bytes: int

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.item_bytes * self.box.size)

    def verified(self, data: bytes) -> Values:
        if xxhash.xxh3_64_hexdigest(data) != self.checksum:
            raise DamagedCheckpoint(f"{self.path}: {self.key} does not match its checksum.", self.path)
        if self.item_bytes == 2:
            # A bf16 is the upper half of an fp32.
            data = (np.frombuffer(data, dtype="<u2").astype("<u4") << 16).tobytes()
        return np.frombuffer(data, dtype="<f4").reshape(self.box.shape)


def read_values(tiles: Iterable[Tile]) -> dict[Tile, Values]:
    """A file's tiles are asked for together, so that an object store is not waited for once for each."""
    values: dict[Tile, Values] = {}
    for path, together in groupby(tiles, key=lambda tile: tile.path):
        group = list(together)
        contents = _read(path, *(tile.span for tile in group))
        values |= {tile: tile.verified(data) for tile, data in zip(group, contents, strict=True)}
    return values


@retried
def read_tiles(path: Path | Readable, record: FileRecord, dtype: str = "F32") -> dict[tuple[str, str], list[Tile]]:
    """The file's tiles by kind and name, once its size and its header are found to be as they were written."""
    with _reading(path):
        size = path.stat().st_size
    if size != record.size:
        raise DamagedCheckpoint(f"{path} has {size} bytes, and {record.size} were written.", path)
    length = _LENGTH_BYTES + int.from_bytes(_read(path, range(_LENGTH_BYTES))[0], "little")
    header = _read(path, range(length))[0] if length <= min(size, _LONGEST_HEADER) else b""
    if xxhash.xxh3_64_hexdigest(header) != record.header_checksum:
        raise DamagedCheckpoint(f"{path}: the header does not match its checksum.", path)
    try:
        return _parse_header(path, header, size, dtype)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path}: the header does not describe the file's tiles: {error!r}.", path) from error


def _parse_header(path: Path | Readable, header: bytes, size: int, dtype: str) -> dict[tuple[str, str], list[Tile]]:
    entries = json.loads(header[_LENGTH_BYTES:])
    checksums = entries.pop("__metadata__")["checksums"]
    if not isinstance(checksums, str) or len(checksums) != _DIGITS * len(entries):
        raise ValueError("not one checksum for each tile")
    tiles, offset, item_bytes = defaultdict(list), 0, _ITEM_BYTES[dtype]
    for number, (key, entry) in enumerate(entries.items()):
        match, (rows, columns) = _KEY.fullmatch(key), entry["shape"]
        if not (match and entry["dtype"] == dtype and rows > 0 and 0 < columns <= MOST_TILE_ELEMENTS // rows):
            raise ValueError(f"{key} is not a tile")
        name, kind, top, left = match.groups()
        box = Box(range(int(top), int(top) + rows), range(int(left), int(left) + columns))
        if entry["data_offsets"] != [offset, offset + item_bytes * box.size]:
            raise ValueError(f"{key} does not follow the tile before it")
        checksum = checksums[number * _DIGITS : (number + 1) * _DIGITS]
        tiles[kind, name].append(Tile(path, key, box, len(header) + offset, checksum, item_bytes))
        offset += item_bytes * box.size
    if len(header) + offset != size:
        raise ValueError("the tiles do not end where the file does")
    return dict(tiles)


@retried
def _read(path: Path | Readable, *spans: range) -> list[bytes]:
    with _reading(path):
        return read_ranges(path, spans)


@contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error


def tile_shape(box: Box) -> tuple[int, int]:
    """A row that is longer than a whole tile, as an expert's is, is cut by itself."""
    return (1, math.prod(TILE_SHAPE)) if len(box.columns) > math.prod(TILE_SHAPE) else TILE_SHAPE
