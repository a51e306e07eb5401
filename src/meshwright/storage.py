"""Writing files: so that they survive a power cut, and as safetensors without a whole file in memory."""

import errno
import json
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A new file, whose content is on the disk when the block ends. Its name is once its folder is synced."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """For a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    """A reader finds the old content or the new, never a mixture."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with durable_file(partial) as file:
        file.write(content)
    partial.replace(path)
    sync(path.parent)


STAGING = ".meshwright-partial"
"""Where an export is written, inside its folder, which may be a link or a mount. It marks the export as unfinished."""
FRESH_EVERY_S = 2.0
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""The errors of a Lustre or an NFS that is mounted without locks."""


@contextmanager
def kept_fresh(path: Path) -> Iterator[None]:
    """A thread renews the file's time of modification, by which other hosts tell that this process lives."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(FRESH_EVERY_S):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=renew, name="keep-fresh", daemon=True).start()
    try:
        yield
    finally:
        done.set()


FLOAT_TYPES = {4: "F32", 2: "BF16"}


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "F32"
    item_bytes: int = 4

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def safetensors_header(tensors: Mapping[str, TensorHeader], **metadata: str) -> bytes:
    """To be followed by the tensors' bytes, in that order and without gaps."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.size]}
        offset += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
