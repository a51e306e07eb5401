"""The prepared folder: tokens-*.npy, which in name order are the token stream, and manifest.json."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError

from meshwright.data.scan import Fingerprint
from meshwright.data.shards import Shard, Tokens
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError
from meshwright.spec.files import read_json_object

VERSION = 1
SHARD_TOKENS = 2**28
_MANIFEST = "manifest.json"
_SHARDS = "tokens-*.npy"


class Manifest(BaseModel, frozen=True):
    version: int
    shards: dict[str, PositiveInt]  # File name to token count.
    fingerprint: str
    tokenizer_fingerprint: str
    vocab_size: int
    end_id: int


def is_prepared(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and any(folder.glob(_SHARDS))


def read_prepared(folder: Path) -> tuple[Manifest, tuple[Shard, ...]]:
    path = folder / _MANIFEST
    fields = read_json_object(path)
    if fields.get("version") != VERSION:
        raise InputError(
            f"{path} has version {fields.get('version')!r}, and this Meshwright reads version {VERSION}. "
            "Upgrade Meshwright, or give the original text."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise damaged(folder, f"{_MANIFEST}, {problem['loc'][0]}: {problem['msg']}") from error
    shards = tuple(Shard.at(path) for path in sorted(folder.glob(_SHARDS)))
    found = {shard.path.name: shard.tokens for shard in shards}
    for name in sorted(found.keys() | manifest.shards.keys()):
        if found.get(name) != manifest.shards.get(name):
            state = f"has {found[name]} tokens" if name in found else "is missing"
            raise damaged(folder, f"{name} {state}, and {_MANIFEST} lists {manifest.shards.get(name, 'none')}")
    return manifest, shards


def damaged(folder: Path, reason: str) -> InputError:
    return InputError(f"The prepared folder {folder} is damaged: {reason}. Copy it again, or give the original text.")


def write_prepared(folder: Path, chunks: Iterable[Tokens], tokenizer: Tokenizer) -> None:
    """Stream `chunks` into a new folder, holding one at a time. A shard ends with the chunk that fills it."""
    folder.mkdir()
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
    fingerprint = Fingerprint()
    shards: dict[str, int] = {}
    remaining = (chunk for chunk in chunks if len(chunk))
    for first in remaining:
        name, count = f"tokens-{len(shards):06d}.npy", 0
        with (folder / name).open("wb") as file:
            _write_header(file, dtype, count)
            for chunk in itertools.chain([first], remaining):
                fingerprint.update(chunk)
                file.write(chunk.astype(dtype).data)
                count += len(chunk)
                if count >= SHARD_TOKENS:
                    break
            _write_header(file, dtype, count)
            file.flush()
            os.fsync(file.fileno())
        shards[name] = count
    manifest = Manifest(
        version=VERSION,
        shards=shards,
        fingerprint=str(fingerprint),
        tokenizer_fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        end_id=tokenizer.end_id,
    )
    (folder / _MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n")


def _write_header(file: BinaryIO, dtype: np.dtype[Any], count: int) -> None:
    # numpy pads the header to one length for any count, so that it can be rewritten in place.
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)})
