"""Text files to one token stream, a batch at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from meshwright.data.progress import progress
from meshwright.data.text import Piece, read_pieces
from meshwright.data.tokenizer import Ids, Tokenizer

# Part of the cache's key. Raise it when the same files and tokenizer would give other tokens.
RULES_VERSION = 1
# Enough pieces to keep the tokenizer's threads busy, and few enough to bound its memory.
BATCH_CHARS = 2**21
_BATCH_PIECES = 4096


def encode_files(files: Sequence[Path], tokenizer: Tokenizer) -> Iterator[Ids]:
    """The files' tokens in order, each file as one document."""
    batch: list[Piece] = []
    chars = 0
    with progress("Tokenizing", total=sum(path.stat().st_size for path in files)) as advance:
        for path in files:
            for piece in read_pieces(path, advance):
                batch.append(piece)
                chars += len(piece.text)
                if chars >= BATCH_CHARS or len(batch) >= _BATCH_PIECES:
                    yield np.concatenate(tokenizer.encode_pieces(batch))
                    batch, chars = [], 0
        if batch:
            yield np.concatenate(tokenizer.encode_pieces(batch))
