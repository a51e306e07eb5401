"""Appending tokens to the shards of a prepared folder, and taking up where an earlier process was killed."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.data.prepare.prepared import SHARDS, shard_name
from meshwright.data.prepare.scan import CHUNK_TOKENS, Fingerprint
from meshwright.data.read.shards import Tokens
from meshwright.storage.files import sync

SHARD_TOKENS = 2**28


class TokenWriter:
    """Every shard but the last is full, so the files are the same however the tokens arrived."""

    def __init__(self, folder: Path, vocab_size: int, pattern: str = SHARDS) -> None:
        self._folder, self._pattern = folder, pattern
        self._dtype: np.dtype[Any] = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
        self._offset = len(self._header(0))
        self._unsynced: set[str] = set()
        self.tokens, self.fingerprint = 0, Fingerprint()

    @property
    def shards(self) -> dict[str, int]:
        return self._divide(self.tokens)

    def rewind(self, tokens: int, fingerprint: str) -> bool:
        """Keep the folder's first `tokens` and drop the rest, provided that they are there and have `fingerprint`."""
        found, kept = Fingerprint(), self._divide(tokens)
        for name, count in kept.items():
            path = self._folder / name
            if not path.exists() or path.stat().st_size < self._place(count):
                return False
            for start in range(0, count, CHUNK_TOKENS):
                found.update(
                    np.fromfile(path, self._dtype, min(CHUNK_TOKENS, count - start), offset=self._place(start))
                )
        if str(found) != fingerprint:
            return False
        for path in self._folder.glob(self._pattern):
            if path.name in kept:
                self._write(path.name, kept[path.name], b"")
            else:
                path.unlink()
        self.tokens, self.fingerprint = tokens, found
        return True

    def append(self, tokens: Tokens) -> None:
        self.fingerprint.update(tokens)
        while len(tokens):
            shard, count = divmod(self.tokens, SHARD_TOKENS)
            part, tokens = tokens[: SHARD_TOKENS - count], tokens[SHARD_TOKENS - count :]
            self._write(shard_name(shard, self._pattern), count, part.astype(self._dtype).tobytes())
            self.tokens += len(part)

    def sync(self) -> None:
        while self._unsynced:
            sync(self._folder / self._unsynced.pop())

    def _write(self, name: str, after: int, content: bytes) -> None:
        """The shard then ends with `content`."""
        self._unsynced.add(name)
        with (self._folder / name).open("r+b" if after else "wb") as file:
            file.write(self._header(after + len(content) // self._dtype.itemsize))
            file.seek(self._place(after))
            file.write(content)
            file.truncate()

    def _place(self, token: int) -> int:
        return self._offset + token * self._dtype.itemsize

    def _header(self, count: int) -> bytes:
        # numpy pads the header to one length for any count, so that it can be rewritten in place.
        fields = {"descr": self._dtype.str, "fortran_order": False, "shape": (count,)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
        return header.getvalue()

    def _divide(self, tokens: int) -> dict[str, int]:
        starts = enumerate(range(0, tokens, SHARD_TOKENS))
        return {shard_name(i, self._pattern): min(SHARD_TOKENS, tokens - start) for i, start in starts}
