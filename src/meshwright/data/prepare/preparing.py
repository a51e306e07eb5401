"""Tokenizing files into a prepared folder, so that a kill at any moment loses about a second of work."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel, NonNegativeInt, ValidationError

from meshwright.data.chat.conversation import first_fields
from meshwright.data.chat.encoder import ChatEncoder
from meshwright.data.prepare import scan
from meshwright.data.prepare.encode import RULES_VERSION, Encoded, Place, encode_chat_files, encode_files
from meshwright.data.prepare.prepared import (
    CHAT_VERSION,
    INDEX_SHARDS,
    JOURNAL,
    MANIFEST,
    VERSION,
    ChatManifest,
    Manifest,
)
from meshwright.data.prepare.scan import Fingerprint
from meshwright.data.prepare.writer import TokenWriter
from meshwright.data.read.records import conversation_form
from meshwright.data.read.token_files import npy_shard
from meshwright.data.tokenize.base import Tokenizer
from meshwright.errors import InputError
from meshwright.notices import Note, tell
from meshwright.storage.cache import cache_key
from meshwright.storage.files import replace_file

SAVE_EVERY_S = 1.0


class _Mark(BaseModel, frozen=True):
    """The input up to `place` made so many tokens."""

    place: Place = Place()
    inputs: str = ""  # The key of the files up to that place.
    documents: NonNegativeInt = 0
    tokens: NonNegativeInt = 0
    fingerprint: str = str(Fingerprint())
    index_entries: NonNegativeInt = 0  # These three are of conversations.
    index_fingerprint: str = str(Fingerprint())
    stop_ids: frozenset[int] = frozenset()


class _Journal(BaseModel):
    version: Literal[1] = 1
    purpose: str | None  # None after bad input, which another command may have to mend.
    marks: list[_Mark]  # The last in the file before, which outlives a repair of the current file, and the newest.
    today: date | None = None  # As in `ChatManifest`.


def date_of_work(folder: Path) -> date:
    """The day on which the folder's conversations were first rendered, so that the same command gives the same."""
    with suppress(OSError, ValidationError):
        return _Journal.model_validate_json((folder / JOURNAL).read_bytes()).today or date.today()
    with suppress(OSError, ValidationError):
        chat = Manifest.model_validate_json((folder / MANIFEST).read_bytes()).chat
        return (chat and chat.today) or date.today()
    return date.today()


class Preparation:
    def __init__(
        self, files: Sequence[Path], tokenizer: Tokenizer, text_field: str, chat: ChatEncoder | None = None
    ) -> None:
        """With `chat`, the files hold conversations."""
        tokenizer.check_can_encode()
        self._files, self._tokenizer, self._text_field, self._chat = files, tokenizer, text_field, chat
        recipe = f"{VERSION} {RULES_VERSION} {tokenizer.fingerprint} {text_field!a}"
        recipe += f" {tokenizer.end_id}" * (tokenizer.end_id != tokenizer.own_end_id)
        recipe = chat.recipe if chat else recipe
        # Each key covers all files so far, so the work before a changed file can be kept.
        self._keys = list(itertools.accumulate(files, lambda key, file: cache_key([file], key), initial=recipe))[1:]
        self._purpose = xxhash.xxh3_128_hexdigest(ascii([recipe, files[0].resolve()]).encode())

    @property
    def key(self) -> str:
        """It changes with anything that would change the tokens."""
        return self._keys[-1]

    def write(self, folder: Path, formerly: Callable[[], "Preparation"] | None = None) -> Manifest:
        """Into a folder that is empty or unfinished, and that no other process writes to.

        `formerly` is what the same command meant to an earlier release, whose unfinished work may be replaced.
        """
        writer = TokenWriter(folder, self._tokenizer.vocab_size)
        index = TokenWriter(folder, 2**32, INDEX_SHARDS)
        marks = [self._resume(folder, writer, index, self._read_marks(folder, formerly))]

        def save(purpose: str | None = self._purpose) -> float:
            writer.sync()
            index.sync()
            journal = _Journal(purpose=purpose, marks=marks, today=self._chat.today if self._chat else None)
            replace_file(folder / JOURNAL, journal.model_dump_json().encode())
            return time.monotonic()

        saved_at, notes = save(), None
        try:
            for tokens, ended, end, texts, chats in self._encode(marks[-1].place):
                notes = self._review(texts) if notes is None else notes
                writer.append(tokens)
                if chats:
                    index.append(chats.lengths)
                mark = _Mark(
                    place=end,
                    inputs=self._keys[end.file],
                    documents=marks[-1].documents + ended,
                    tokens=writer.tokens,
                    fingerprint=str(writer.fingerprint),
                    index_entries=index.tokens,
                    index_fingerprint=str(index.fingerprint),
                    stop_ids=marks[-1].stop_ids.union(chats.stop_ids if chats else ()),
                )
                marks = [marks[-1] if marks[-1].place.file < end.file else marks[0], mark]
                if time.monotonic() >= saved_at + SAVE_EVERY_S:
                    saved_at = save()
        except InputError:
            save(purpose=None)
            raise
        except KeyboardInterrupt:
            save()
            raise
        index.sync()
        return self._finish(folder, writer, marks[-1], self._review([]) if notes is None else notes)

    def _encode(self, start: Place) -> Iterator[Encoded]:
        if self._chat:
            return encode_chat_files(self._files, self._chat, self._text_field, start)
        return encode_files(self._files, self._tokenizer, self._text_field, start)

    def _review(self, texts: Sequence[str]) -> list[Note]:
        """At the beginning, for the work may take hours."""
        notes = (self._chat.tokenizer if self._chat else self._tokenizer).review(texts)
        if not self._chat and (form := conversation_form(first_fields(self._files, self._text_field))):
            message = (
                f"{self._files[0]} is read as plain text from its field `{self._text_field}`, so every token counts. "
                f"To train on the conversations in its `{'` and `'.join(form)}`, set data.text_field or --text-field "
                "to `messages`."
            )
            notes += [Note(message, True)] * (self._text_field not in form)
        for note in notes:
            tell(str(note))
        return notes

    def _resume(self, folder: Path, writer: TokenWriter, index: TokenWriter, marks: Sequence[_Mark]) -> _Mark:
        def rewind(to: _Mark) -> bool:
            return writer.rewind(to.tokens, to.fingerprint) and index.rewind(to.index_entries, to.index_fingerprint)

        for mark in reversed(marks):
            same_input = self._keys[mark.place.file : mark.place.file + 1] == [mark.inputs]
            if same_input and rewind(mark):
                tell(f"Resuming after {mark.tokens:,} tokens, in {self._files[mark.place.file]}.")
                return mark
        if marks:
            tell(f"Beginning again: the input, how it is read, or the unfinished tokens in {folder} have changed.")
        rewind(beginning := _Mark())
        return beginning

    def _read_marks(self, folder: Path, formerly: Callable[[], "Preparation"] | None) -> list[_Mark]:
        try:
            journal = _Journal.model_validate_json((folder / JOURNAL).read_bytes())
        except FileNotFoundError:
            return []
        except ValidationError as error:
            raise InputError(
                f"{folder / JOURNAL} is damaged, or from another version of Meshwright. Delete its folder."
            ) from error
        marks = [mark for mark in journal.marks if mark.tokens]
        is_anothers = marks and journal.purpose not in (None, self._purpose)
        if is_anothers and not (formerly and journal.purpose == formerly()._purpose):
            raise InputError(
                f"{folder} holds unfinished work on other files, or with another tokenizer, end token, text field or "
                "chat template. Finish it with the command that began it, delete it, or choose another --out."
            )
        return marks

    def _finish(self, folder: Path, writer: TokenWriter, last: _Mark, notes: Sequence[Note]) -> Manifest:
        if not last.documents:
            others = " and the other files hold" if len(self._files) > 1 else " holds"
            raise InputError(f"{self._files[0]}{others} no documents.")
        shards = [npy_shard(folder / name) for name in writer.shards]
        assert self._tokenizer.end_id is not None
        chat = None
        if self._chat:
            chat = ChatManifest(
                index_fingerprint=last.index_fingerprint,
                templates=self._chat.templates,
                splitting=self._chat.splitting,
                today=self._chat.today,
                stop_ids=tuple(sorted(last.stop_ids)),
            )
        manifest = Manifest(
            version=CHAT_VERSION if chat else VERSION,
            shards=writer.shards,
            fingerprint=str(writer.fingerprint),
            tokenizer_fingerprint=self._tokenizer.fingerprint,
            vocab_size=self._tokenizer.vocab_size,
            end_id=self._tokenizer.end_id,
            documents=last.documents,
            inputs=self.key,
            sample=scan.sample(shards).fingerprint if writer.tokens > scan.WHOLE_TOKENS else None,
            tokenizer_content=self._tokenizer.content,
            warnings=tuple(note.message for note in notes if note.is_warning),
            chat=chat,
        )
        writer.sync()
        written = manifest.model_dump_json(indent=2, exclude=None if chat else {"chat"})
        replace_file(folder / MANIFEST, f"{written}\n".encode())
        (folder / JOURNAL).unlink()
        return manifest
