"""Token streams on disk: files of ids, read one after the other through memory maps."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshwright.errors import InputError

Tokens = NDArray[np.integer[Any]]

# Each map holds a file descriptor, and a corpus may have more shards than a process has descriptors.
_MAX_OPEN_MAPS = 128
_HOW_TO_SAVE = "Save one 1-D array of integer token ids with numpy.save."


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: int
    dtype: str
    offset: int  # Of the first token, in bytes. The last token ends the file.
    index: Path | None = None  # The .idx of a Megatron pair.

    def map(self) -> Tokens:
        try:
            if self.path.stat().st_size != self.offset + self.tokens * np.dtype(self.dtype).itemsize:
                raise InputError(f"{self.path} changed while in use: it no longer has {self.tokens} tokens.")
            if not self.tokens:  # An empty file cannot be mapped.
                return np.empty(0, self.dtype)
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.tokens))
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error


class ShardReader:
    """Random access to the concatenation of shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]

    @functools.lru_cache(_MAX_OPEN_MAPS)  # noqa: B019  # One limit for the readers of all sources together.
    def _map(self, index: int) -> Tokens:
        return self._shards[index].map()

    def read_into(self, out: NDArray[np.int64], start: int) -> None:
        while len(out):
            index = bisect.bisect_right(self._starts, start) - 1
            part = self._map(index)[start - self._starts[index] :][: len(out)]
            out[: len(part)] = part
            out, start = out[len(part) :], start + len(part)


def npy_shard(path: Path) -> Shard:
    try:
        # Unlike numpy.load, this has no path that unpickles or unzips.
        array = np.lib.format.open_memmap(path, mode="r")
        extra_bytes = path.stat().st_size - array.offset - array.nbytes
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a complete .npy file of numbers ({error}). {_HOW_TO_SAVE}") from error
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype} values. {_HOW_TO_SAVE}")
    if array.ndim != 1:
        raise InputError(f"{path} has shape {array.shape}. Flatten it with array.reshape(-1) and save it again.")
    if extra_bytes:
        raise InputError(f"{path} has {extra_bytes} more bytes after its array. {_HOW_TO_SAVE}")
    return Shard(path.absolute(), len(array), array.dtype.str, array.offset)
