"""Text to token ids: the built-in `bytes` tokenizer, or a Hugging Face tokenizer.json."""

import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from meshwright.config.files import locate_folder, read_json_object, read_text
from meshwright.data.read.pieces import Piece
from meshwright.errors import InputError

Ids = NDArray[np.uint32]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_COPIED_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
TOKENIZER_FILES = (*_COPIED_FILES, "tokenizer_config.json", "config.json")
# The class of transformers, in versions 4 and 5, that takes tokenizer.json as it is.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
# For a qwen2 model transformers adds a token of this name unless it exists, which would make 258 of the bytes' 257.
_END_TOKEN = "<|endoftext|>"


class Tokenizer(ABC):
    vocab_size: int  # The highest id + 1, added tokens included.
    end_id: int
    fingerprint: str
    # What the tokenizer's template puts around a document, the end token apart.
    _prefix: Sequence[int] = ()
    _suffix: Sequence[int] = ()

    def encode(self, pieces: Sequence[Piece]) -> Ids:
        """The ids of the pieces, end to end. A document gets what the template adds, its text, and one end token."""
        # Python's own arrays, because numpy's overhead would outweigh a short document.
        stream = array("I")
        for piece, ids in zip(pieces, self._encode_plain([p.before + p.text for p in pieces]), strict=True):
            if piece.before:
                ids = self._without_context(piece, ids)
            else:
                stream.extend(self._prefix)
            stream += ids
            already_ended = not self._suffix and len(ids) > 0 and ids[-1] == self.end_id
            if piece.last and not already_ended:
                stream.extend((*self._suffix, self.end_id))
        return np.frombuffer(stream, np.uint32)

    def _without_context(self, piece: Piece, ids: "array[int]") -> "array[int]":
        """Some tokenizers put a space before any text. The preceding character took it, and is removed again."""
        [context] = self._encode_plain([piece.before])
        if ids[: len(context)] == context:
            return ids[len(context) :]
        [ids] = self._encode_plain([piece.text])
        return ids

    @abstractmethod
    def _encode_plain(self, texts: list[str]) -> Iterable["array[int]"]:
        """The ids of the texts, with nothing added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """With the special tokens spelled out."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Add the files that transformers.AutoTokenizer needs to a model's folder."""


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    vocab_size = 257
    end_id = 256
    fingerprint = "bytes"

    def _encode_plain(self, texts: list[str]) -> Iterable["array[int]"]:
        return (array("I", np.frombuffer(text.encode(), np.uint8).astype(np.uint32).tobytes()) for text in texts)

    def decode(self, ids: Sequence[int]) -> str:
        parts = (bytes([each]) if each < self.end_id else _END_TOKEN.encode() for each in ids if each <= self.end_id)
        return b"".join(parts).decode(errors="replace")

    def save(self, folder: Path) -> None:
        # Byte-level BPE spells printable bytes as themselves, and the others as the characters from 256 on.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(sorted(char for char in alphabet if ord(char) >= 256))
        vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | {_END_TOKEN: self.end_id}, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([_END_TOKEN])
        config = {
            "tokenizer_class": _GENERIC_CLASS,
            "eos_token": _END_TOKEN,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        _write(folder, {"tokenizer.json": backend.to_str().encode()}, config)


class HubTokenizer(Tokenizer):
    """The tokenizer of a Hugging Face folder."""

    def __init__(self, folder: Path) -> None:
        definition = read_text(folder / "tokenizer.json")
        self._folder = folder
        self._config = _optional_json(folder / "tokenizer_config.json")
        try:
            self._backend = _build_backend(definition, self._config)
            # Held in memory, since a run saves them days after it read them.
            paths = [path for pattern in _COPIED_FILES for path in folder.glob(pattern)]
            self._files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InputError(
                f"Cannot load the tokenizer in {folder}: {error}. Download its files again, or upgrade `tokenizers`."
            ) from error
        self.end_id = _find_end_id(folder, self._backend)
        self._prefix, suffix = _template(self._backend, probe=f"{self._backend.id_to_token(self.end_id)}a")
        self._suffix = suffix[:-1] if suffix[-1:] == [self.end_id] else suffix
        self.vocab_size = max(*self._backend.get_vocab().values(), *self._prefix, *self._suffix, self.end_id) + 1
        identity = [definition, self._config.get("added_tokens_decoder"), self.end_id]
        self.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())

    def _encode_plain(self, texts: list[str]) -> Iterable["array[int]"]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise InputError(
                f"The tokenizer in {self._folder} cannot encode this text ({error}). Use another, or `bytes`."
            ) from error
        return (array("I", encoding.ids) for encoding in encodings)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        config = dict(self._config)
        # `auto_map` names code, which is never copied. With no class, transformers picks one by the model's type.
        if config.pop("auto_map", None) or not config.get("tokenizer_class"):
            config["tokenizer_class"] = _GENERIC_CLASS
        config["eos_token"] = config.get("eos_token") or self._backend.id_to_token(self.end_id)
        _write(folder, self._files, config)


def load_tokenizer(source: str) -> Tokenizer:
    """The tokenizer that `source` names: `bytes`, a folder or a hub name."""
    if source == "bytes":
        return ByteTokenizer()
    folder = locate_folder(source, TOKENIZER_FILES)
    if (folder / "tokenizer.json").exists():
        return HubTokenizer(folder)
    if has_tokenizer(folder):
        raise InputError(
            f"{source} has a tokenizer, but no tokenizer.json. Convert it with "
            "transformers.AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER) and give that FOLDER."
        )
    raise InputError(
        f"{source} has no tokenizer.json. As the tokenizer, give a folder or hub name with one, or `bytes`."
    )


def has_tokenizer(folder: Path) -> bool:
    """Whether the folder holds a tokenizer of any kind, even one that `load_tokenizer` refuses."""
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def _build_backend(definition: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None  # It is unseeded, so each machine would make other tokens.
    # transformers also honours added tokens that only tokenizer_config.json lists.
    for _, token in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
        if backend.token_to_id(token["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**token)])
    return backend


def _template(backend: tokenizers.Tokenizer, probe: str) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer adds before and after a text."""
    encoding = backend.encode(probe)
    inside = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]


def _find_end_id(folder: Path, backend: tokenizers.Tokenizer) -> int:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if token := _optional_json(folder / name).get("eos_token"):
            content = token.get("content") if isinstance(token, dict) else token
            if (found := backend.token_to_id(str(content))) is None:
                raise InputError(f"{folder / name}: eos_token {content!r} is not in tokenizer.json. Name one that is.")
            return int(found)
    ids = _optional_json(folder / "config.json").get("eos_token_id")
    end_id = ids[0] if isinstance(ids, list) and ids else ids
    if isinstance(end_id, int) and 0 <= end_id < 2**32 and backend.id_to_token(end_id) is not None:
        return end_id
    raise InputError(
        f'The tokenizer in {folder} has no token to end a document with. Set "eos_token" in its tokenizer_config.json.'
    )


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _write(folder: Path, files: dict[str, bytes], config: dict[str, Any]) -> None:
    for name, content in (files | {"tokenizer_config.json": json.dumps(config, indent=2).encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
