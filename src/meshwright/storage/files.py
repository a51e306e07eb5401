"""Operations on files and folders, alike on a disk and in an object store. What they write survives a power cut."""

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from meshwright.errors import InputError, StorageFault
from meshwright.storage.objects import ObjectPath, holds_secret, is_url

Place = Path | ObjectPath
"""Both have pathlib's methods for naming, listing and reading."""
P = TypeVar("P", Path, ObjectPath)

STAGING = ".meshwright-partial"
"""It lies inside a folder that is being filled, which may be a link or a mount, and marks that as unfinished."""
FRESH_EVERY_S = 2.0
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""The errors of a Lustre or an NFS that is mounted without locks."""
_COPY_BYTES = 2**24


class Readable(Protocol):
    """A file that is not on a disk."""

    def stat(self) -> Any:
        """It has `st_size`."""

    def read_ranges(self, spans: Sequence[range]) -> list[bytes]: ...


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


def read_ranges(path: Path | Readable, spans: Sequence[range]) -> list[bytes]:
    if not isinstance(path, Path):
        return path.read_ranges(spans)
    with path.open("rb", buffering=0) as file:
        return [os.pread(file.fileno(), len(span), span.start) for span in spans]


def common_folder(files: Iterable[Place]) -> Place:
    """The deepest that holds them all. They must lie on one disk, or in one bucket."""
    return place(os.path.commonpath([str(folder.absolute()) for folder in {file.parent for file in files}]))


def name_within(folder: Place, path: Place) -> Path:
    return Path(*path.absolute().parts[len(folder.parts) :])


def files_under(folder: Place) -> list[Path]:
    """Their names within it, at any depth."""
    if isinstance(folder, ObjectPath):
        return [path.relative_to(folder) for path in folder.files()]
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def copy_file(source: Place, target: Place) -> None:
    size = source.stat().st_size
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
    elif isinstance(source, ObjectPath) and source.copy_within_store(target, size):
        return
    with source.open("rb") as old, durable_file(target, size) as new:
        shutil.copyfileobj(old, new, _COPY_BYTES)


def copy_tree(source: Place, target: Place) -> None:
    """Over what is there. A source that does not exist has no files."""
    for name in files_under(source):
        copy_file(source / name, target / name)


@contextmanager
def filling(folder: Place) -> Iterator[Path]:
    """Yields a folder on a disk, whose files become a new `folder`. Until `is_filled`, that counts for nothing."""
    if isinstance(folder, ObjectPath):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            with marked_unfinished(folder):
                copy_tree(Path(scratch), folder)
        return
    remove_tree(partial := folder.with_name(".partial"))
    partial.mkdir(parents=True)
    yield partial
    for path in partial.rglob("*"):
        sync(path)
    partial.rename(folder)


def is_filled(folder: Place) -> bool:
    return folder.is_dir() and not (folder / STAGING).exists()


@contextmanager
def marked_unfinished(folder: ObjectPath) -> Iterator[None]:
    """A store cannot move files into place, so they are written there. After an error the mark stays."""
    if (mark := folder / STAGING).is_file():
        folder.abort_uploads()
    mark.touch()
    yield
    mark.unlink()


def remove_tree(folder: Place, must: bool = False) -> None:
    """As far as it can be, unless it `must` go."""
    if isinstance(folder, Path):
        return shutil.rmtree(folder, ignore_errors=not must)
    try:
        folder.remove(folder.files())
    except (OSError, StorageFault):
        if must:
            raise


@contextmanager
def kept_fresh(path: Place) -> Iterator[None]:
    """A thread renews an empty object's or a file's time, by which other hosts tell that this process lives."""
    with repeating(lambda: path.touch() if isinstance(path, ObjectPath) else os.utime(path)):
        yield


@contextmanager
def repeating(action: Callable[[], None]) -> Iterator[None]:
    """In a thread, every FRESH_EVERY_S, whatever the storage answers."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(FRESH_EVERY_S):
            with suppress(OSError, StorageFault):
                action()

    threading.Thread(target=renew, name="keep-fresh", daemon=True).start()
    try:
        yield
    finally:
        done.set()
