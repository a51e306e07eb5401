"""From what the user names as data to a description of its token stream."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from meshwright.config.files import absolute
from meshwright.data.chat.conversation import holds_conversations
from meshwright.data.chat.encoder import ChatEncoder, ChatOptions
from meshwright.data.chat.packing import ConversationIndex, Packing, PackingRules
from meshwright.data.prepare.headers import open_shards
from meshwright.data.prepare.prepared import (
    INDEX_SHARDS,
    JOURNAL,
    ChatManifest,
    Manifest,
    damaged,
    is_prepared,
    read_index,
    read_prepared,
    shard_name,
)
from meshwright.data.prepare.preparing import Preparation
from meshwright.data.prepare.scan import Occurrence, Scan, scan, scan_whole
from meshwright.data.read.companions import Selection, select_data
from meshwright.data.read.formats import find_files, format_of
from meshwright.data.read.hub import local_source
from meshwright.data.read.remote import on_this_machine
from meshwright.data.read.shards import Shard, ShardReader, Stamp
from meshwright.data.read.token_files import open_shard
from meshwright.data.tokenize.base import Tokenizer
from meshwright.errors import DataChanged, InputError
from meshwright.notices import Note
from meshwright.retries import retried
from meshwright.storage.cache import cache_root, locked
from meshwright.storage.files import Place, place


class OutsideVocabulary(InputError):
    """A token id that the model has no embedding for."""


@dataclass(frozen=True)
class Corpus:
    """A token stream on a disk or in an object store. It holds no open file, so it can be sent to other processes."""

    source: str
    shards: tuple[Shard, ...]
    scan: Scan
    manifest: Manifest | None = None
    """Ids that were made elsewhere have none."""
    files: tuple[Place, ...] = ()
    """What `source` named, unless that is a prepared folder."""
    text_stamps: tuple[Stamp, ...] = ()
    """Of `files`, if they are text."""
    notes: tuple[Note, ...] = ()
    reads_cards: bool = False
    """Whether `files` include some that are no data, because a run of the first release began so."""
    vocab_size: int = 2**63
    """Of the model that it has been fitted to."""
    alias: str | None = None
    """The fingerprint of all its tokens, where only a sample was scanned and the run knows it by that."""
    index: ConversationIndex | None = None
    """Of conversations."""
    packing: Packing | None = None
    """Of conversations, once they are packed."""

    @property
    def chat(self) -> ChatManifest | None:
        return self.manifest.chat if self.manifest else None

    @property
    def stamps(self) -> list[tuple[Place, Stamp]]:
        """Of every file that the stream comes from."""
        return [*((shard.path, shard.stamp) for shard in self.shards), *zip(self.files, self.text_stamps, strict=False)]

    @property
    def path(self) -> str:
        return absolute(self.source)

    @cached_property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """The same for the same token values, whatever their path, dtype or sharding.

        Conversations with another mask, or in other samples, have another.
        """
        if self.chat and self.packing:
            rules = self.packing.rules._replace(fewest_samples=self.packing.samples)
            parts = self.scan.fingerprint, self.chat.index_fingerprint, *rules
            return xxhash.xxh3_128_hexdigest(" ".join(map(str, parts)).encode())
        return self.alias or self.scan.fingerprint

    def whole_fingerprint(self, cache_dir: Path | None) -> str:
        """As the first release had it for a stream of any length. That release has left it in the cache."""
        return (
            self.manifest.fingerprint if self.manifest else scan_whole(self.shards, cache_root(cache_dir)).fingerprint
        )

    def sample_count(self, seq_len: int) -> int:
        return self.packing.samples if self.packing else (self.tokens - 1) // seq_len

    def packed(self, rules: PackingRules) -> Self:
        """Text stays as it is."""
        if not self.index:
            return self
        packing = Packing(self.index, rules)
        if not packing.samples:
            problem = "has an answer that begins within" if rules.cuts else "fits"
            raise InputError(
                f"None of the {packing.left_out:,} conversation(s) of {self.source} {problem} data.seq_len="
                f"{rules.seq_len}. The longest needs data.seq_len={packing.longest - 1}. "
                f"Raise that{'' if rules.cuts else ', or set data.too_long=cut'}."
            )
        return replace(self, packing=packing)

    def holds(self, token: int, among_first: int) -> bool:
        for shard in self.shards:
            if among_first > 0 and token in shard.read([range(shard.tokens)[:among_first]])[0]:
                return True
            among_first -= shard.tokens
        return False

    def fitted(self, vocab_size: int, seq_len: int, global_batch: int) -> Self:
        """Refuses ids that the model has no embedding for, and less data than one batch."""
        fitted = replace(self, vocab_size=vocab_size)
        for found in (self.scan.lowest, self.scan.highest):
            fitted._check_id(found)
        self.check_length(seq_len, global_batch)
        return fitted

    def check_read(self, rows: NDArray[np.int64], starts: Sequence[int]) -> None:
        """Of the tokens from each of those positions, before they are trained on."""
        if not rows.size or self.scan.lowest.id <= rows.min() <= rows.max() <= self.scan.highest.id:
            return
        # A network file system can show another host's edit before it shows the file's new time.
        if not self.scan.is_sampled:
            raise DataChanged(f"{self.source} changed while in use: it holds token ids that it did not before.")
        for flat in (rows.argmin(), rows.argmax()):
            row, at = divmod(int(flat), rows.shape[1])
            if not 0 <= rows[row, at] < self.vocab_size:
                found = Occurrence(int(rows[row, at]), *ShardReader(self.shards).locate(starts[row] + at))
                self._check_id(found, " To go on, overwrite that id in its place.")

    def _check_id(self, found: Occurrence, advice: str = "") -> None:
        if 0 <= found.id < self.vocab_size:
            return
        shard = self.shards[found.shard]
        remedy = (
            "Remove padding and ignored labels, or save the ids in a wider dtype if they overflowed."
            if found.id < 0
            else f"Use the model's own tokenizer, or set model.config.vocab_size={found.id + 1} or more."
        )
        if shard.is_bare:
            remedy = f"It has no header, and was read as {np.dtype(shard.dtype)}: check data.token_dtype. Or: {remedy}"
        origin = "" if shard.path.name == Path(self.source).name else f" (the tokens of {self.source})"
        raise OutsideVocabulary(
            f"Token id {found.id} at position {found.position} of {shard.path}{origin} is outside the model's "
            f"vocabulary of {self.vocab_size} (ids 0 to {self.vocab_size - 1}).{advice or f' {remedy}'}"
        )

    def check_length(self, seq_len: int, global_batch: int) -> None:
        samples = self.sample_count(seq_len)
        if samples >= global_batch or self.packing:
            return
        remedies = [f"at least {global_batch * seq_len + 1} tokens"]
        if samples:
            remedies.append(f"train.global_batch={samples} or less")
        if longest := (self.tokens - 1) // global_batch:
            remedies.append(f"data.seq_len={longest} or less")
        raise InputError(
            f"{self.source} is too little data for one batch of {global_batch}: its {self.tokens} tokens make "
            f"{samples} samples at data.seq_len={seq_len}. Use {', or '.join(remedies)}."
        )


@retried
def open_corpus(
    source: str,
    tokenizer: Callable[[], Tokenizer],
    cache_dir: Path | None,
    text_field: str = "text",
    token_dtype: str | None = None,
    reads_cards: bool = False,
    chat: ChatOptions | None = None,
) -> Corpus:
    """Open a prepared folder, token ids, text or conversations. Only the last two call `tokenizer`.

    Many processes may call this at once.
    """
    local, cache = local_source(source), cache_root(cache_dir)
    path = place(local).expanduser()
    try:
        if source and is_prepared(path):
            return open_prepared(source, path, cache)
        found = find_files(local)
        _check_cache_is_apart(path, cache)
        for folder in {file.parent for file in found}:
            if (folder / JOURNAL).is_file() and not is_prepared(folder):
                raise InputError(f"{folder} is not fully prepared. Run the same `meshwright prepare` again.")
            if (folder / shard_name(0, INDEX_SHARDS)).is_file() and is_prepared(folder):
                raise InputError(
                    f"{folder} holds prepared conversations, which {source} would read without their loss mask. "
                    "Name that folder as a source of its own."
                )
        selection = select_data(found)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    reads_cards, notes = reads_cards and bool(selection.passed_over), tuple(selection.notes(source))
    if reads_cards:
        message = f"{source}: this run began by training on {selection.passed_over[0].name} too, and goes on so."
        selection, notes = Selection(found, []), (Note(message, True),)
    ids, others = ([file for file in selection.data if format_of(file).holds_ids == wanted] for wanted in (True, False))
    if ids and others:
        raise InputError(
            f"{source} holds both token ids ({ids[0]}) and other files ({others[0]}). Choose with a glob such as "
            f"'**/*{ids[0].suffix}', or name each part as a source of its own."
        )
    if texts := on_this_machine(others, cache):
        preparation = Preparation(texts, loaded := tokenizer(), text_field)
        if not is_prepared(_entry(preparation, cache)) and holds_conversations(texts, text_field):
            preparation = Preparation(texts, loaded, text_field, ChatEncoder(loaded, chat or ChatOptions()))
        stamps = tuple(Stamp.of(file.stat()) for file in texts)
        corpus = replace(
            _open_text(source, preparation, cache), files=tuple(file.absolute() for file in texts), text_stamps=stamps
        )
    else:
        corpus = _open_ids(source, ids, token_dtype, cache)
    return replace(corpus, notes=notes, reads_cards=reads_cards)


def _open_ids(source: str, files: Sequence[Place], token_dtype: str | None, cache: Path) -> Corpus:
    shards = open_shards(files, lambda file: open_shard(file, token_dtype), f"any {token_dtype}", cache)
    if not any(shard.tokens for shard in shards):
        raise InputError(f"{source} holds no tokens. One batch needs train.global_batch * data.seq_len + 1 of them.")
    return Corpus(source, shards, scan(shards, cache), files=tuple(shard.path for shard in shards))


@retried
def open_prepared(source: str, folder: Place, cache: Path) -> Corpus:
    manifest, shards = read_prepared(folder, cache)
    if not shards:
        raise damaged(folder)
    found = scan(shards, cache)
    # The first release kept no fingerprint of a sample.
    if found.fingerprint != ((manifest.sample or found.fingerprint) if found.is_sampled else manifest.fingerprint):
        raise damaged(folder)
    return Corpus(source, shards, found, manifest, index=read_index(folder, manifest.chat) if manifest.chat else None)


def _entry(preparation: Preparation, cache: Path) -> Path:
    return cache / f"text-{preparation.key}"


def _open_text(source: str, preparation: Preparation, cache: Path) -> Corpus:
    folder = _entry(preparation, cache)
    # A whole entry needs no lock, so a read-only cache works.
    with suppress(InputError, OSError):
        return open_prepared(source, folder, cache)
    try:
        with locked(folder):
            with suppress(InputError):
                return open_prepared(source, folder, cache)
            _prepare_entry(folder, preparation)
            return open_prepared(source, folder, cache)
    except OSError as error:
        raise InputError(
            f"Cannot write tokens to {cache}: {error.strerror}. Set data.cache_dir to a writable folder with room."
        ) from error


def _prepare_entry(folder: Path, preparation: Preparation) -> None:
    """An unfinished entry is resumed, and a damaged one is made anew."""
    if is_prepared(folder) or not (folder / JOURNAL).exists():
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        preparation.write(folder)
    except InputError:
        # Mended input has another key, so nothing would come back for this entry.
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _check_cache_is_apart(source: Place, cache: Path) -> None:
    if not (isinstance(source, Path) and source.is_dir()) or not cache.resolve().is_relative_to(source.resolve()):
        return
    if not any(part.startswith(".") for part in cache.resolve().relative_to(source.resolve()).parts):
        raise InputError(f"The cache {cache} lies inside {source} and would be read as data. Move data.cache_dir.")
