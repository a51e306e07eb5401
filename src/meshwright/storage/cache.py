"""Where derived and downloaded data is kept, and how the ranks of a job take turns to make it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

import xxhash
from filelock import FileLock, SoftFileLock
from pydantic import TypeAdapter

from meshwright.errors import DataChanged, InputError
from meshwright.storage.files import NO_FLOCK, Place, copy_file
from meshwright.storage.objects import ObjectPath, ObjectStat

T = TypeVar("T")

_DOWNLOADS_AT_ONCE = 8


def cache_root(cache_dir: Path | None) -> Path:
    if cache_dir is None:
        cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "meshwright"
    return cache_dir.expanduser().absolute()


def cache_key(files: Sequence[Path], recipe: str) -> str:
    """A name that changes with `recipe` and with any file's path, size or modification time."""
    key = xxhash.xxh3_128(recipe.encode())
    for path in files:
        try:
            stat = path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        key.update(json.dumps([str(path.resolve()), stat.st_size, stat.st_mtime_ns]).encode())
    return key.hexdigest()


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Wait until no other process works on the cache's `entry`. A killed holder's lock is released by the system."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(entry.with_suffix(".lock")).acquire()
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        held = SoftFileLock(entry.with_suffix(".soft-lock")).acquire()
    with held:
        yield


def remembered(entry: Path, kind: type[T], find: Callable[[], T]) -> T:
    """What `find` returns. Of the ranks that share the cache, one calls it, and no later attempt does."""
    adapter, result = TypeAdapter(kind), None

    def recall() -> T | None:
        with suppress(OSError, ValueError):  # Absent, or half written.
            return adapter.validate_python(json.loads(entry.read_text()))
        return None

    # A cache that cannot be written costs time, and nothing else.
    with suppress(OSError):
        if (result := recall()) is None:
            with locked(entry):
                if (result := recall()) is None:
                    result = find()
                    entry.write_text(json.dumps(adapter.dump_python(result), default=str))
    return find() if result is None else result


def local_folder(folder: Place, patterns: Sequence[str] = ("*",)) -> Path:
    """The folder itself or, of one in an object store, a copy in the cache of the files that match `patterns`.

    As in the hub's patterns, `*` also stands for a slash.
    """
    if isinstance(folder, Path):
        return folder
    files = folder.files()
    wanted = [path for path in files if any(fnmatchcase(str(path.relative_to(folder)), each) for each in patterns)]
    return fetch(folder, files, wanted, cache_root(None))


def fetch(
    folder: ObjectPath, state: Mapping[ObjectPath, ObjectStat], wanted: Sequence[ObjectPath], cache: Path
) -> Path:
    """The folder's copy in the cache, once it has the `wanted` files. With another `state`, it is another copy."""
    key = json.dumps([str(folder), *((path.key, stat.identity) for path, stat in state.items())])
    copy = cache / f"objects-{xxhash.xxh3_128_hexdigest(key.encode())}" / folder.name

    def fetch_one(number: int, path: ObjectPath) -> None:
        if not (target := copy / path.relative_to(folder)).exists():
            copy_file(path, partial := copy.with_name(f".partial-{number}"))
            if path.stat().identity != state[path].identity:
                raise DataChanged(f"{path} changed while it was downloaded.")
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.rename(target)

    try:
        with locked(copy.parent), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            copy.mkdir(parents=True, exist_ok=True)
            list(pool.map(fetch_one, range(len(wanted)), wanted))
    except OSError as error:
        raise InputError(f"Cannot download {folder} to {cache}: {error.strerror}.") from error
    return copy
