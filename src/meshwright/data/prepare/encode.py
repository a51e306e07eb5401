"""Files to one token stream. One thread reads while the others tokenize, and the batches keep their order."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from meshwright.cluster.hardware import core_count
from meshwright.data.prepare.progress import progress
from meshwright.data.read.documents import read_pieces
from meshwright.data.read.pieces import Piece
from meshwright.data.tokenize.base import Ids, Tokenizer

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
    pieces: list[Piece]


def encode_files(files: Sequence[Path], tokenizer: Tokenizer, text_field: str, start: Place) -> Iterator[Encoded]:
    def encode(batch: list[Piece], end: Place) -> Encoded:
        return Encoded(tokenizer.encode(batch), sum(piece.last for piece in batch), end, batch)

    cores = core_count()
    pending: deque[Future[Encoded]] = deque()
    # The tokenizer releases the interpreter's lock. One thread more than cores covers the moments when it does not.
    with ThreadPoolExecutor(cores + 1) as pool:
        for batch, end in _read_batches(files, text_field, start):
            pending.append(pool.submit(encode, batch, end))
            if len(pending) > cores + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _read_batches(files: Sequence[Path], text_field: str, start: Place) -> Iterator[tuple[list[Piece], Place]]:
    batch: list[Piece] = []
    chars = count = 0
    sizes = [path.stat().st_size for path in files]
    with progress("Tokenizing", total=sum(sizes), done=sum(sizes[: start.file])) as advance:
        for file in range(start.file, len(files)):
            # A compressed file cannot be entered in its middle, so what is done is read again, but not tokenized.
            count = start.pieces if file == start.file else 0
            for piece in islice(read_pieces(files[file], text_field, advance), count, None):
                batch.append(piece)
                chars, count = chars + len(piece.text), count + 1
                if chars >= BATCH_CHARS or len(batch) >= _BATCH_PIECES:
                    yield batch, Place(file, count)
                    batch, chars = [], 0
        if batch:
            yield batch, Place(len(files) - 1, count)
