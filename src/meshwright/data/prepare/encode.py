"""Files to one token stream. One thread reads while the others tokenize, and the batches keep their order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from meshwright.cluster.hardware import core_count
from meshwright.data.chat.conversation import FIELDS
from meshwright.data.chat.encoder import ChatEncoder, EncodedChats
from meshwright.data.prepare.progress import progress
from meshwright.data.read.documents import read_pieces, read_records
from meshwright.data.read.pieces import Piece
from meshwright.data.read.records import Record
from meshwright.data.tokenize.base import Ids, Tokenizer
from meshwright.notices import tell

T = TypeVar("T")

# Raise it when the same files and tokenizer would give other tokens or other pieces.
RULES_VERSION = 2
# Each core works on a batch, so this bounds the memory.
BATCH_CHARS = 2**18
_BATCH_PIECES = 1024


class Place(NamedTuple):
    """In the input: after so many pieces of this file."""

    file: int = 0
    pieces: int = 0


class Encoded(NamedTuple):
    tokens: Ids
    documents: int
    end: Place
    texts: list[str]
    """The beginnings of its documents."""
    chats: EncodedChats | None = None


def encode_files(files: Sequence[Path], tokenizer: Tokenizer, text_field: str, start: Place) -> Iterator[Encoded]:
    def encode(batch: list[Piece], end: Place) -> Encoded:
        texts = [piece.text for piece in batch if not piece.before]
        return Encoded(tokenizer.encode(batch), sum(piece.last for piece in batch), end, texts)

    def read(file: Path, on_bytes: Callable[[int], None]) -> Iterator[tuple[Piece, int]]:
        return ((piece, len(piece.text)) for piece in read_pieces(file, text_field, on_bytes))

    return _in_threads(encode, _read_batches(files, read, start))


def encode_chat_files(files: Sequence[Path], encoder: ChatEncoder, text_field: str, start: Place) -> Iterator[Encoded]:
    """Each conversation is one piece."""

    def encode(batch: list[Record], end: Place) -> Encoded:
        chats = encoder.encode(batch)
        return Encoded(chats.tokens, len(batch), end, chats.texts, chats)

    def read(file: Path, on_bytes: Callable[[int], None]) -> Iterator[tuple[Record, int]]:
        record = None
        for record in read_records(file, FIELDS, text_field, on_bytes):
            yield record, record.size
        if record is None:
            tell(f"warning: {file} holds no records.")

    return _in_threads(encode, _read_batches(files, read, start))


def _in_threads(
    encode: Callable[[list[T], Place], Encoded], batches: Iterator[tuple[list[T], Place]]
) -> Iterator[Encoded]:
    cores = core_count()
    pending: deque[Future[Encoded]] = deque()
    # The tokenizer releases the interpreter's lock. One thread more than cores covers the moments when it does not.
    with ThreadPoolExecutor(cores + 1) as pool:
        for batch, end in batches:
            pending.append(pool.submit(encode, batch, end))
            if len(pending) > cores + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _read_batches(
    files: Sequence[Path], read: Callable[[Path, Callable[[int], None]], Iterator[tuple[T, int]]], start: Place
) -> Iterator[tuple[list[T], Place]]:
    """`read` gives a file's pieces, each with its characters."""
    batch: list[T] = []
    chars = count = 0
    sizes = [path.stat().st_size for path in files]
    with progress("Tokenizing", total=sum(sizes), done=sum(sizes[: start.file])) as advance:
        for file in range(start.file, len(files)):
            # A compressed file cannot be entered in its middle, so what is done is read again, but not tokenized.
            count = start.pieces if file == start.file else 0
            for piece, size in islice(read(files[file], advance), count, None):
                batch.append(piece)
                chars, count = chars + size, count + 1
                if chars >= BATCH_CHARS or len(batch) >= _BATCH_PIECES:
                    yield batch, Place(file, count)
                    batch, chars = [], 0
        if batch:
            yield batch, Place(len(files) - 1, count)
