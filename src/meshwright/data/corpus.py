"""From what the user names as data to a description of its token stream."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from meshwright.data.cache import cache_key, cache_root, locked
from meshwright.data.discover import find_text_files
from meshwright.data.encode import RULES_VERSION, encode_files
from meshwright.data.prepared import VERSION, damaged, is_prepared, read_prepared, write_prepared
from meshwright.data.scan import Scan, scan
from meshwright.data.shards import Shard
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError


@dataclass(frozen=True)
class Corpus:
    """A token stream on disk. It holds no open file, so it can be sent to other processes."""

    source: str
    shards: tuple[Shard, ...]
    scan: Scan
    tokenizer_fingerprint: str | None  # None for a bare .npy, whose tokenizer is unknown.
    end_id: int | None = None

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """The same for the same token values, whatever their path, dtype or sharding."""
        return self.scan.fingerprint

    def sample_count(self, seq_len: int) -> int:
        return (self.tokens - 1) // seq_len

    def holds(self, token: int, among_first: int) -> bool:
        for shard in self.shards:
            if among_first > 0 and token in shard.map()[:among_first]:
                return True
            among_first -= shard.tokens
        return False

    def check_fits(self, vocab_size: int, seq_len: int, global_batch: int) -> None:
        """Refuse ids that the model has no embedding for, and less data than one batch."""
        for found in (self.scan.lowest, self.scan.highest):
            if 0 <= found.id < vocab_size:
                continue
            remedy = (
                "Remove padding and ignored labels, or save the ids in a wider dtype if they overflowed."
                if found.id < 0
                else f"Use the model's own tokenizer, or a model with a vocab_size of at least {found.id + 1}."
            )
            path = self.shards[found.shard].path
            origin = "" if path.name == Path(self.source).name else f" (the tokens of {self.source})"
            raise InputError(
                f"Token id {found.id} at position {found.position} of {path}{origin} is outside the model's "
                f"vocabulary of {vocab_size} (ids 0 to {vocab_size - 1}). {remedy}"
            )
        self.check_length(seq_len, global_batch)

    def check_length(self, seq_len: int, global_batch: int) -> None:
        samples = self.sample_count(seq_len)
        if samples >= global_batch:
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


def open_corpus(source: str, tokenizer: Callable[[], Tokenizer], cache_dir: Path | None) -> Corpus:
    """Open a .npy, a prepared folder, or text. Only text calls `tokenizer`. Many processes may call this at once."""
    if not source.strip():
        raise InputError("The path of the data is empty. Give a text file, a folder, a glob or a .npy of token ids.")
    path, cache = Path(source).expanduser(), cache_root(cache_dir)
    try:
        is_npy = path.suffix.lower() == ".npy" and path.is_file()
        prepared = path.is_dir() and is_prepared(path)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    if is_npy:
        return _describe(source, (Shard.at(path),), cache, tokenizer_fingerprint=None)
    if prepared:
        return _open_prepared(source, path, cache)
    _check_cache_is_apart(path, cache)
    return _open_text(source, find_text_files(source), tokenizer(), cache)


def _describe(source: str, shards: tuple[Shard, ...], cache: Path, tokenizer_fingerprint: str | None) -> Corpus:
    if not any(shard.tokens for shard in shards):
        raise InputError(f"{source} holds no tokens. One batch needs train.global_batch * data.seq_len + 1 of them.")
    return Corpus(source, shards, scan(shards, cache), tokenizer_fingerprint)


def _open_prepared(source: str, folder: Path, cache: Path) -> Corpus:
    manifest, shards = read_prepared(folder)
    corpus = _describe(source, shards, cache, manifest.tokenizer_fingerprint)
    if corpus.fingerprint != manifest.fingerprint:
        raise damaged(folder, "its tokens do not match the fingerprint in its manifest")
    return replace(corpus, end_id=manifest.end_id)


def _open_text(source: str, files: list[Path], tokenizer: Tokenizer, cache: Path) -> Corpus:
    folder = cache / f"text-{cache_key(files, recipe=f'{VERSION} {RULES_VERSION} {tokenizer.fingerprint}')}"
    # An entry that is absent or damaged is made anew. A whole one needs no lock, so a read-only cache works.
    with suppress(InputError, OSError):
        return _open_prepared(source, folder, cache)
    try:
        with locked(folder):
            with suppress(InputError):
                return _open_prepared(source, folder, cache)
            _tokenize_into(folder, files, tokenizer)
            return _open_prepared(source, folder, cache)
    except OSError as error:
        raise InputError(
            f"Cannot write tokens to {cache}: {error.strerror}. Set data.cache_dir to a writable folder with room."
        ) from error


def _tokenize_into(folder: Path, files: list[Path], tokenizer: Tokenizer) -> None:
    partial = folder.with_suffix(".partial")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        write_prepared(partial, encode_files(files, tokenizer), tokenizer)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _check_cache_is_apart(source: Path, cache: Path) -> None:
    if not source.is_dir() or not cache.resolve().is_relative_to(source.resolve()):
        return
    if not any(part.startswith(".") for part in cache.resolve().relative_to(source.resolve()).parts):
        raise InputError(f"The cache {cache} lies inside {source} and would be read as data. Move data.cache_dir.")
