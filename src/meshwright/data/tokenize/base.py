"""What every tokenizer does with a document, and the built-in `bytes` tokenizer."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from meshwright.data.read.pieces import Piece
from meshwright.data.tokenize.folder import GENERIC_CLASS, write_files
from meshwright.errors import InputError
from meshwright.notices import Note

Ids = NDArray[np.uint32]

# For a qwen2 model transformers adds a token of this name unless it exists, which would make 258 of the bytes' 257.
_END_TOKEN, _END_ID = "<|endoftext|>", 256


class Tokenizer(ABC):
    vocab_size: int  # The highest id + 1, added tokens included.
    fingerprint: str
    """The name under which runs and prepared folders know it."""
    own_end_id: int | None
    chosen_end_id: int | None = None
    pad_id: int | None = None
    plain_fingerprint: str | None = None
    """As the first release had it, which applied little of tokenizer_config.json."""
    prefix: Sequence[int] = ()
    """What its template puts before a document."""
    _suffix: Sequence[int] = ()

    @property
    def end_id(self) -> int | None:
        """The token that ends a document."""
        return self.own_end_id if self.chosen_end_id is None else self.chosen_end_id

    @property
    def content(self) -> str:
        """A digest of all that decides a text's ids. The spelling of the files leaves no trace in it."""
        return self.fingerprint

    def check_can_encode(self) -> None:
        if self.end_id is None:
            raise InputError(f"{self} names no eos_token to end a document with. Choose one: data.end_id or --end-id.")
        if self.token(self.end_id) is None:
            raise InputError(f"{self} has no id {self.end_id} to end a document with.")

    def review(self, texts: Sequence[str]) -> list[Note]:
        """How its ids may differ from what the user expects, on these texts or on others."""
        return []

    def token(self, token_id: int) -> str | None:
        """How its vocabulary spells that id."""
        return None

    def is_special(self, token_id: int) -> bool:
        """Whether ordinary text never gives that id."""
        return token_id == self.own_end_id or self.token(token_id) is None

    def encode(self, pieces: Sequence[Piece]) -> Ids:
        """The ids of the pieces, end to end. A document gets what the template adds, its text, and one end token."""
        # Python's own arrays, because numpy's overhead would outweigh a short document.
        stream, end_id = array("I"), self.end_id
        assert end_id is not None
        for piece, ids in zip(pieces, self._encode_plain([p.before + p.text for p in pieces]), strict=True):
            if piece.before:
                ids = self._without_context(piece, ids)
            else:
                stream.extend(self.prefix)
            stream += ids
            already_ended = not self._suffix and len(ids) > 0 and ids[-1] == end_id
            if piece.last and not already_ended:
                stream.extend((*self._suffix, end_id))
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
    def decode(self, ids: Sequence[int]) -> str | None:
        """With the special tokens spelled out."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Add the files that transformers.AutoTokenizer needs to a model's folder."""


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    vocab_size = 257
    own_end_id = _END_ID
    fingerprint = "bytes"

    def __str__(self) -> str:
        return "The tokenizer `bytes`"

    def _encode_plain(self, texts: list[str]) -> Iterable["array[int]"]:
        return (array("I", np.frombuffer(text.encode(), np.uint8).astype(np.uint32).tobytes()) for text in texts)

    def token(self, token_id: int) -> str | None:
        return self.decode([token_id]) if 0 <= token_id <= _END_ID else None

    def decode(self, ids: Sequence[int]) -> str:
        parts = (bytes([each]) if each < _END_ID else _END_TOKEN.encode() for each in ids if each <= _END_ID)
        return b"".join(parts).decode(errors="replace")

    def save(self, folder: Path) -> None:
        # Byte-level BPE spells printable bytes as themselves, and the others as the characters from 256 on.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = iter(sorted(char for char in alphabet if ord(char) >= 256))
        vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | {_END_TOKEN: _END_ID}, merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([_END_TOKEN])
        config = {
            "tokenizer_class": GENERIC_CLASS,
            "eos_token": _END_TOKEN,
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_files(folder, {"tokenizer.json": backend.to_str().encode()}, config)
