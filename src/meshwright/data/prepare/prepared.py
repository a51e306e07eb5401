"""The prepared folder: tokens-*.npy, which in name order are the token stream, and manifest.json.

Conversations also have turns-*.npy, their index.
"""

from datetime import date
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from meshwright.config.files import read_json_object
from meshwright.data.chat.packing import ConversationIndex
from meshwright.data.prepare.headers import open_shards
from meshwright.data.prepare.scan import Fingerprint
from meshwright.data.read.shards import Shard
from meshwright.data.read.token_files import npy_shard
from meshwright.data.tokenize.folder import Splitting, Templates
from meshwright.errors import InputError
from meshwright.storage.files import Place

VERSION = 1
CHAT_VERSION = 2
"""Of a folder of conversations, which a release that knows no loss mask must refuse."""
MANIFEST = "manifest.json"
SHARDS, INDEX_SHARDS = "tokens-*.npy", "turns-*.npy"
# It stands in the manifest's place while the folder is written.
JOURNAL = "unfinished.json"


class ChatManifest(BaseModel, frozen=True):
    index_fingerprint: str
    templates: Templates
    splitting: Splitting
    today: date | None  # What the template was told, if it asks.
    stop_ids: tuple[NonNegativeInt, ...] = Field(min_length=1)  # The tokens that end the assistant's turns.


class Manifest(BaseModel, frozen=True):
    version: int
    shards: dict[str, PositiveInt]  # File name to token count.
    fingerprint: str
    tokenizer_fingerprint: str
    vocab_size: int
    end_id: int
    documents: int | None = None
    inputs: str | None = None  # A hash of the files' paths, sizes and times, and of how they were tokenized.
    sample: str | None = None  # The fingerprint of a stream that is too long to be checked whole.
    tokenizer_content: str | None = None  # Unlike its fingerprint, the same however its files are spelled.
    warnings: tuple[str, ...] = ()  # About the tokenizer. Each run on these tokens repeats them.
    chat: ChatManifest | None = None


def shard_name(number: int, pattern: str = SHARDS) -> str:
    return pattern.replace("*", f"{number:06d}")


def is_prepared(folder: Place) -> bool:
    return (folder / MANIFEST).is_file() and any(folder.glob(SHARDS))


def read_prepared(folder: Place, cache: Path) -> tuple[Manifest, tuple[Shard, ...]]:
    path = folder / MANIFEST
    fields = read_json_object(path)
    if fields.get("version") != (CHAT_VERSION if fields.get("chat") else VERSION):
        raise InputError(
            f"{path} has version {fields.get('version')!r}, and this Meshwright reads version {VERSION} for text and "
            f"{CHAT_VERSION} for conversations. Upgrade Meshwright, or give the original text."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise damaged(folder, f"{MANIFEST}, {problem['loc'][0]}: {problem['msg']}") from error
    shards = open_shards(sorted(folder.glob(SHARDS), key=str), npy_shard, "npy", cache)
    found = {shard.path.name: shard.tokens for shard in shards}
    for name in sorted(found.keys() | manifest.shards.keys()):
        if found.get(name) != manifest.shards.get(name):
            state = f"has {found[name]} tokens" if name in found else "is missing"
            raise damaged(folder, f"{name} {state}, and {MANIFEST} lists {manifest.shards.get(name, 'none')}")
    return manifest, shards


def read_index(folder: Place, chat: ChatManifest) -> ConversationIndex:
    shards = (npy_shard(folder / name) for name in sorted(path.name for path in folder.glob(INDEX_SHARDS)))
    lengths = np.concatenate([np.zeros(0, np.uint32), *(shard.read([range(shard.tokens)])[0] for shard in shards)])
    (found := Fingerprint()).update(lengths)
    if str(found) != chat.index_fingerprint:
        raise damaged(folder, f"its {INDEX_SHARDS} do not match the fingerprint in its manifest")
    return ConversationIndex(lengths)


def damaged(folder: Place, reason: str = "its tokens do not match the fingerprint in its manifest") -> InputError:
    return InputError(
        f"The prepared folder {folder} is damaged: {reason}. Copy it again, or delete it and prepare it anew."
    )
