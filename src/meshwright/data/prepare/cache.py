"""Where derived data is kept, and how the ranks of a job take turns to make it."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import xxhash
from filelock import FileLock, SoftFileLock
from pydantic import TypeAdapter

from meshwright.errors import InputError
from meshwright.storage import NO_FLOCK

T = TypeVar("T")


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
