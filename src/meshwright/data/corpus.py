"""From what the user names as data to a description of its token stream."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from meshwright.config.files import absolute
from meshwright.data.prepare.cache import cache_root, locked
from meshwright.data.prepare.prepared import JOURNAL, damaged, is_prepared, read_prepared
from meshwright.data.prepare.preparing import Preparation
from meshwright.data.prepare.scan import Scan, scan
from meshwright.data.read.formats import Format, find_files, format_of
from meshwright.data.read.token_files import Shard, Stamp, megatron_shard, npy_shard
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError
from meshwright.retries import retried


@dataclass(frozen=True)
class Corpus:
    """A token stream on disk. It holds no open file, so it can be sent to other processes."""

    source: str
    shards: tuple[Shard, ...]
    scan: Scan
    # Both are unknown for ids that were made elsewhere.
    tokenizer_fingerprint: str | None = None
    end_id: int | None = None
    files: tuple[Path, ...] = ()
    """What `source` named, unless that is a prepared folder."""
    text_stamps: tuple[Stamp, ...] = ()
    """Of `files`, if they are text."""

    @property
    def stamps(self) -> list[tuple[Path, Stamp]]:
        """Of every file that the stream comes from."""
        return [*((shard.path, shard.stamp) for shard in self.shards), *zip(self.files, self.text_stamps, strict=False)]

    @property
    def path(self) -> str:
        return absolute(self.source)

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
            if among_first > 0 and token in shard.read([range(shard.tokens)[:among_first]])[0]:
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


@retried
def open_corpus(
    source: str, tokenizer: Callable[[], Tokenizer], cache_dir: Path | None, text_field: str = "text"
) -> Corpus:
    """Open a prepared folder, token ids, or text. Only text calls `tokenizer`. Many processes may call this at once."""
    path, cache = Path(source).expanduser(), cache_root(cache_dir)
    try:
        if source and is_prepared(path):
            return open_prepared(source, path, cache)
        files = find_files(source)
        _check_cache_is_apart(path, cache)
        for folder in {file.parent for file in files}:
            if (folder / JOURNAL).exists() and not is_prepared(folder):
                raise InputError(f"{folder} is not fully prepared. Run the same `meshwright prepare` again.")
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from error
    ids, texts = ([file for file in files if format_of(file).holds_ids == wanted] for wanted in (True, False))
    if ids and texts:
        raise InputError(
            f"{source} holds both token ids ({ids[0]}) and other files ({texts[0]}). Choose with a glob such as "
            f"'**/*{ids[0].suffix}', or name each part as a source of its own."
        )
    if texts:
        preparation = Preparation(texts, tokenizer(), text_field)
        stamps = tuple(Stamp.of(file.stat()) for file in texts)
        return replace(_open_text(source, preparation, cache), files=tuple(texts), text_stamps=stamps)
    # Both files of a pair give the same shard.
    shards = tuple(dict.fromkeys(npy_shard(f) if format_of(f) is Format.NPY else megatron_shard(f) for f in ids))
    if not any(shard.tokens for shard in shards):
        raise InputError(f"{source} holds no tokens. One batch needs train.global_batch * data.seq_len + 1 of them.")
    return Corpus(source, shards, scan(shards, cache), files=tuple(shard.path for shard in shards))


@retried
def open_prepared(source: str, folder: Path, cache: Path) -> Corpus:
    manifest, shards = read_prepared(folder)
    if not shards or (found := scan(shards, cache)).fingerprint != manifest.fingerprint:
        raise damaged(folder, "its tokens do not match the fingerprint in its manifest")
    return Corpus(source, shards, found, manifest.tokenizer_fingerprint, manifest.end_id)


def _open_text(source: str, preparation: Preparation, cache: Path) -> Corpus:
    folder = cache / f"text-{preparation.key}"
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


def _check_cache_is_apart(source: Path, cache: Path) -> None:
    if not source.is_dir() or not cache.resolve().is_relative_to(source.resolve()):
        return
    if not any(part.startswith(".") for part in cache.resolve().relative_to(source.resolve()).parts):
        raise InputError(f"The cache {cache} lies inside {source} and would be read as data. Move data.cache_dir.")
