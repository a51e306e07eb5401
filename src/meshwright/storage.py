"""Writes that survive a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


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
