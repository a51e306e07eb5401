"""A key in an object store, with as much of `pathlib.Path` as a store can honour.

It has no `__fspath__`, so whatever needs a real file fails loudly. A folder is the keys that begin with its name.
"""

import errno
import io
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self, TypeVar

from meshwright.errors import InputError
from meshwright.storage import client

T = TypeVar("T")

NO_CREDENTIALS = "A URL must not hold credentials, for it is logged. Put them in the environment."
PART_BYTES = 16 * 2**20
"""A larger object goes up in parts."""
_MOST_PARTS, _PARTS_AT_ONCE = 9_000, 4
_LARGEST_COPY = 5 * 10**9
# A request costs about as much as this many bytes more.
_GAP_BYTES = 2**17
_URL = re.compile(r"(s3|gs|az):/+([^/]*)(.*)", re.DOTALL | re.IGNORECASE)
_SECRET = re.compile(r"[a-z][a-z0-9+.-]+:/+(?:[^/]*@|[^/,]*:[^,]*@|.*\?[^/]*=)", re.DOTALL | re.IGNORECASE)


def is_url(text: str) -> bool:
    """`pathlib` has made one slash of two by the time that some come here."""
    return bool(_URL.match(text))


def holds_secret(text: str) -> bool:
    """Whether it is a URL with a user, a password or a signature in it."""
    return bool(_SECRET.match(text))


class ObjectStat(NamedTuple):
    st_size: int
    st_mtime: float
    """By the store's clock."""
    etag: str
    version: str | None

    @classmethod
    def of(cls, meta: Any) -> Self:
        return cls(meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or "", meta["version"])

    @property
    def identity(self) -> str:
        """It changes with the content. Azure quotes an ETag in some answers and not in others."""
        return f"{self.st_size} {self.etag.strip(chr(34))}"


@dataclass(frozen=True)
class ObjectPath:
    root: str
    """The scheme and the bucket."""
    parts: tuple[str, ...]

    @classmethod
    def parse(cls, url: str) -> Self:
        if holds_secret(url):
            raise InputError(NO_CREDENTIALS)
        if not (match := _URL.fullmatch(url)) or not re.fullmatch(r"[\w.-]+", match[2], re.ASCII):
            raise InputError(f"{url} names no bucket. Write it as in s3://bucket/folder.")
        path = cls(f"{match[1].lower()}://{match[2]}", ()) / match[3].lstrip("/")
        if ".." in path.parts or re.search(r"[\x00-\x1f\x7f]", url):
            raise InputError(f"{url!r} has .. or a control character in it, which no object's name may.")
        return path

    def __str__(self) -> str:
        return "/".join((self.root, *self.parts))

    def __truediv__(self, name: str | PurePath) -> Self:
        return type(self)(self.root, (*self.parts, *PurePosixPath(name).parts))

    def __lt__(self, other: Self) -> bool:
        return (self.root, self.parts) < (other.root, other.parts)

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.root.partition("://")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return type(self)(self.root, self.parts[:-1])

    def relative_to(self, folder: Self) -> Path:
        return Path(*self.parts[len(folder.parts) :])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        return self

    absolute = expanduser = resolve

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder needs no making."""

    def stat(self) -> ObjectStat:
        if not self.parts:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return ObjectStat.of(self._ask(lambda store: store.head(self.key)))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        return self._ask(lambda store: bool(next(iter(store.list(self.key, chunk_size=1)), ())))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator[Self]:
        """A folder that does not exist is empty."""
        return iter(self.entries())

    def entries(self) -> dict[Self, ObjectStat | None]:
        """The folder's own, in order. A folder among them has None."""
        found = self._ask(lambda store: store.list_with_delimiter(self.key))
        stats = {meta["path"]: ObjectStat.of(meta) for meta in found["objects"]}
        return {self._at(key): stats.get(key) for key in sorted({*found["common_prefixes"], *stats} - {self.key})}

    def glob(self, pattern: str) -> Iterator[Self]:
        """Among the folder's own entries."""
        return (path for path in self.iterdir() if fnmatchcase(path.name, pattern))

    def files(self) -> dict[Self, ObjectStat]:
        """All that lie under it, in order, but for the empty objects with which consoles mark folders."""
        listed = self._ask(lambda store: store.list(self.key).collect())
        found = {self._at(meta["path"]): ObjectStat.of(meta) for meta in listed}
        folders = {self.parts, *(path.parts[:depth] for path in found for depth in range(len(path.parts)))}
        return {path: found[path] for path in sorted(found) if found[path].st_size or path.parts not in folders}

    def read_bytes(self) -> bytes:
        return self.read_with_stat()[0]

    def read_with_stat(self) -> tuple[bytes, ObjectStat]:
        def read(store: Any) -> tuple[bytes, ObjectStat]:
            result = store.get(self.key)
            stat = ObjectStat.of(result.meta)
            return bytes(result.bytes()), stat

        return self._ask(read)

    def read_ranges(self, spans: Sequence[range]) -> list[bytes]:
        """Several at a time, and neighbours in one request. Each must lie within the object."""
        starts, ends = [span.start for span in spans if span], [span.stop for span in spans if span]
        read = self._ask(lambda store: store.get_ranges(self.key, starts=starts, ends=ends, coalesce=_GAP_BYTES))
        parts = map(bytes, read)
        return [next(parts) if span else b"" for span in spans]

    def open(self, mode: Literal["rb"], buffering: int = 2**20) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self), buffering or io.DEFAULT_BUFFER_SIZE)

    def write_bytes(self, content: bytes) -> None:
        self._ask(lambda store: store.put(self.key, content, use_multipart=False))

    def touch(self) -> None:
        self.write_bytes(b"")

    def swap(self, content: bytes, seen: ObjectStat | None) -> ObjectStat:
        """A conditional put. It raises FileExistsError unless the object is as `seen`, where None is absent."""
        # Google's store goes by the version.
        mode = {"e_tag": seen.etag, **({"version": seen.version} if seen.version else {})} if seen else "create"
        try:
            result = self._ask(lambda store: store.put(self.key, content, mode=mode))
        except FileExistsError:
            # The put may have been repeated after its answer was lost, and have met itself.
            held, stat = self.read_with_stat()
            if held != content:
                raise
            return stat
        return ObjectStat(len(content), math.nan, result["e_tag"], result["version"])

    @contextmanager
    def uploading(self, size: int) -> Iterator[BinaryIO]:
        """A stream of about `size` bytes. The object appears whole when the block ends, and not after an error."""
        upload = _Upload(self, max(PART_BYTES, size // _MOST_PARTS))
        yield upload  # type: ignore[misc]
        upload.finish()

    def copy_within_store(self, target: Self, size: int) -> bool:
        """Returns whether the store can make this copy by itself."""
        if can := target.root == self.root and size <= _LARGEST_COPY:
            self._ask(lambda store: store.copy(self.key, target.key))
        return can

    def unlink(self, missing_ok: bool = True) -> None:
        self.remove([self])

    def remove(self, paths: Iterable[Self]) -> None:
        """Objects of this bucket, many to a request."""
        if keys := [path.key for path in paths]:
            with suppress(FileNotFoundError):
                self._ask(lambda store: store.delete(keys))

    def abort_uploads(self) -> None:
        """Those under it that were never finished. Azure drops them by itself, and Google's need a lifecycle rule."""
        if self.root.startswith("s3:"):
            client.abort_s3_uploads(self.root, "".join(f"{part}/" for part in self.parts))

    def _at(self, key: str) -> Self:
        return type(self)(self.root, ()) / key

    def _ask(self, action: Callable[[Any], T]) -> T:
        return client.request(self.root, str(self), action)


class _RangeReader(io.RawIOBase):
    def __init__(self, path: ObjectPath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        [data] = self._path.read_ranges([range(self._position, min(self._position + most, self._size))])
        self._position += len(data)
        return data


class _Upload:
    """Up to a part goes in one put."""

    def __init__(self, path: ObjectPath, part_bytes: int) -> None:
        self._path, self._part_bytes, self._held = path, part_bytes, bytearray()
        self._parts: Any = None

    def seekable(self) -> bool:
        return False

    def write(self, data: bytes | memoryview) -> None:
        self._held += data
        if len(self._held) > self._part_bytes:
            self._pass_on()

    def finish(self) -> None:
        if self._parts is None:
            return self._path.write_bytes(bytes(self._held))
        self._pass_on()
        with client.plain_errors(str(self._path)):
            self._parts.close()

    def _pass_on(self) -> None:
        store = client.open_bucket(self._path.root, is_patient=True)
        import obstore

        with client.plain_errors(str(self._path)):
            limits = {"buffer_size": self._part_bytes, "max_concurrency": _PARTS_AT_ONCE}
            self._parts = self._parts or obstore.open_writer(store, self._path.key, **limits)  # type: ignore[arg-type]
            self._parts.write(bytes(self._held))
        self._held.clear()
