"""A document in pieces of bounded size, so that the tokenizer's memory is bounded and its threads share the work."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE_CHARS = 2**15
# Places that the usual tokenizers never merge across, best first. Each pattern ends at the last such place.
_CUTS = (
    re.compile(r"(?s).*\w(?= \w)"),
    re.compile(r"(?s).*\S\n(?=\w)"),
    re.compile(r'(?s).*[^\W_](?=[\s.,:;")\]\u3002\uff0c])'),
)


class Piece(NamedTuple):
    """Part of a document; by default all of it."""

    text: str
    before: str = ""  # The character that precedes it in the document.
    last: bool = True


def cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """The pieces of one document, the same however it is divided into `blocks`. An empty one is one empty piece."""
    pending = before = ""
    for block in blocks:
        pending, start = pending + block, 0
        while len(pending) > (limit := start + PIECE_CHARS):
            match = next(filter(None, (place.match(pending, start, limit) for place in _CUTS)), None)
            end = match.end() if match else limit
            yield Piece(pending[start:end], before, last=False)
            before, start = pending[end - 1], end
        pending = pending[start:]
    yield Piece(pending, before)
