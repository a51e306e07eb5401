"""The headers of a corpus's token files. Of many files, one rank reads them, and the others only ask for stamps."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from meshwright.data.read.remote import listed
from meshwright.data.read.shards import READERS, Shard, Stamp
from meshwright.storage.cache import cache_key, remembered
from meshwright.storage.files import Place

FEW_FILES = 64
_PAIR = (".bin", ".idx")


def open_shards(
    files: Sequence[Place], open_one: Callable[[Place], Shard], recipe: str, cache: Path
) -> tuple[Shard, ...]:
    """`recipe` tells one `open_one` from another. Both files of a Megatron pair give the same shard, once."""

    def open_all() -> tuple[Shard, ...]:
        with ThreadPoolExecutor(READERS) as pool:
            return tuple(dict.fromkeys(pool.map(open_one, files)))

    if len(files) <= FEW_FILES:
        return open_all()
    stamps, known = [], {str(path): stat for path, stat in listed(files).items()}
    for file in files:
        # The type of its tokens may stand in a file beside it.
        stem, suffix = os.path.splitext(str(file.absolute()))  # noqa: PTH122
        for each in {".bin": _PAIR, ".idx": _PAIR, ".ds": (".ds", ".ds.metadata")}.get(suffix, [suffix]):
            with suppress(OSError, KeyError):
                stamps.append((stem + each, Stamp.of(known[stem + each] if known else os.stat(stem + each))))  # noqa: PTH116
    return remembered(cache / f"headers-{cache_key([], f'1 {recipe} {stamps!a}')}.json", tuple[Shard, ...], open_all)
