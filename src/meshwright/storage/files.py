"""Operations on files and folders, alike on a disk and in an object store. What they write survives a power cut."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from meshwright.errors import InputError, StorageFault
from meshwright.storage.objects import ObjectPath, holds_secret, is_url

Place = Path | ObjectPath
"""Both have pathlib's methods for naming, listing and reading."""

STAGING = ".meshwright-partial"
"""It lies inside a folder that is being filled, which may be a link or a mount, and marks that as unfinished."""
FRESH_EVERY_S = 2.0
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""The errors of a Lustre or an NFS that is mounted without locks."""
_COPY_BYTES = 2**26


def place(name: "str | os.PathLike[str] | Place") -> Place:
    """From a path, or from an s3://, gs:// or az:// URL."""
    text = str(name) if isinstance(name, ObjectPath) else os.fspath(name)
    if is_url(text) or holds_secret(text):
        return ObjectPath.parse(text)
    if "://" in text and text.partition("://")[0].isalnum():
        raise InputError(f"{text} is a URL, and only those of s3://, gs:// and az:// are understood.")
    return Path(text)


@contextmanager
def durable_file(path: Place, size: int = 0) -> Iterator[BinaryIO]:
    """A new file of about `size` bytes, stored when the block ends. Its name on a disk is once its folder is synced."""
    if isinstance(path, ObjectPath):
        with path.uploading(size) as upload:
            yield upload
        return
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync(path: Place) -> None:
    """For a file or a folder."""
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(path: Place, content: bytes) -> None:
    """A reader finds the old content or the new, never a mixture."""
    if isinstance(path, ObjectPath):
        return path.write_bytes(content)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with durable_file(partial) as file:
        file.write(content)
    partial.replace(path)
    sync(path.parent)


def read_ranges(path: Place, spans: Sequence[range]) -> list[bytes]:
    if isinstance(path, ObjectPath):
        return path.read_ranges(spans)
    with path.open("rb", buffering=0) as file:
        return [os.pread(file.fileno(), len(span), span.start) for span in spans]


def files_under(folder: Place) -> list[Path]:
    """Their names within it, at any depth."""
    if isinstance(folder, ObjectPath):
        return [Path(*path.parts[len(folder.parts) :]) for path in folder.files()]
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def copy_file(source: Place, target: Place) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(target, Path):
        target.unlink(missing_ok=True)
    with source.open("rb") as old, durable_file(target, source.stat().st_size) as new:
        shutil.copyfileobj(old, new, _COPY_BYTES)


def copy_tree(source: Place, target: Place) -> None:
    """Over what is there. A source that does not exist has no files."""
    for name in files_under(source):
        copy_file(source / name, target / name)


def remove_tree(folder: Place) -> None:
    """As far as it can be."""
    if isinstance(folder, Path):
        return shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError, StorageFault):
        folder.remove(folder.files())


@contextmanager
def kept_fresh(path: Place) -> Iterator[None]:
    """A thread renews an empty object's or a file's time, by which other hosts tell that this process lives."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(FRESH_EVERY_S):
            with suppress(OSError, StorageFault):
                path.touch() if isinstance(path, ObjectPath) else os.utime(path)

    threading.Thread(target=renew, name="keep-fresh", daemon=True).start()
    try:
        yield
    finally:
        done.set()
