"""The bytes of a plain, gzip or zstd file, a block at a time."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

import zstandard

from meshwright.data.read.formats import COMPRESSIONS, refuse_lfs_pointer
from meshwright.errors import InputError

BLOCK_BYTES = 2**16
# pzstd begins with a skippable frame.
_MAGIC = {"gzip": re.compile(rb"\x1f\x8b"), "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")}
# The one reader of zstandard that notices a missing end has no limit on its output, and a byte may grow 32,768-fold.
_ZSTD_FEED_BYTES = 2**10
_ZSTD_WINDOW_BYTES = 2**31  # zstd --long=31


class BrokenCompression(Exception):
    """The reader of the content adds the file's name and how far it had come."""


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def read_blocks(path: Path, on_bytes: Callable[[int], None]) -> Iterator[bytes]:
    """`on_bytes` hears of the file's own bytes, as they are stored."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek())
            compression, named = compression_of(file.peek(4)), COMPRESSIONS.get(path.suffix.lower())
            if named and not compression:
                raise InputError(f"{path} is not a {named} file, in spite of its name. Fetch it again, or rename it.")
            done = 0
            try:
                for block in _unzstd(file) if compression == "zstd" else _read(file, compression == "gzip"):
                    on_bytes(file.tell() - done)
                    done = file.tell()
                    yield block
            except EOFError as error:
                raise BrokenCompression(f"the {compression} data is cut short. Fetch the file again") from error
            except (gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
                raise BrokenCompression(f"the {compression} data is damaged ({error}). Fetch the file again") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read(file: BufferedReader, is_gzip: bool) -> Iterator[bytes]:
    reader = gzip.GzipFile(fileobj=file) if is_gzip else file
    while block := reader.read1(BLOCK_BYTES):
        yield block


def _unzstd(file: BufferedReader) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    frame, unused = decompressor.decompressobj(), b""
    while feed := unused or file.read(_ZSTD_FEED_BYTES):
        if frame.eof:
            frame = decompressor.decompressobj()
        output = frame.decompress(feed)
        unused = frame.unused_data if frame.eof else b""
        yield from (output[start : start + BLOCK_BYTES] for start in range(0, len(output), BLOCK_BYTES))
    if not frame.eof:
        raise EOFError
