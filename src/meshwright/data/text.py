"""A text file as clean pieces of bounded size."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import InputError
from meshwright.spec.files import encoding_of

PIECE_CHARS = 2**15
BLOCK_BYTES = 2**16
# Places that the usual tokenizers never merge across, best first. Each pattern ends at the last such place.
_CUTS = (
    re.compile(r"(?s).*\w(?= \w)"),
    re.compile(r"(?s).*\S\n(?=\w)"),
    re.compile(r'(?s).*[^\W_](?=[\s.,:;")\]\u3002\uff0c])'),
)


@dataclass(frozen=True)
class Piece:
    """Part of a document; by default all of it."""

    text: str
    before: str = ""  # The character that precedes it in the document.
    last: bool = True


def read_pieces(path: Path, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
    """The file's text without a byte-order mark and with LF line ends. An empty file is one empty piece."""
    pending = before = ""
    for text in _decode(path, on_bytes):
        pending += text
        while len(pending) > PIECE_CHARS:
            match = next(filter(None, (cut.match(pending, 0, PIECE_CHARS) for cut in _CUTS)), None)
            end = match.end() if match else PIECE_CHARS
            yield Piece(pending[:end], before, last=False)
            before, pending = pending[end - 1], pending[end:]
    yield Piece(pending, before)


def _decode(path: Path, on_bytes: Callable[[int], None]) -> Iterator[str]:
    line = 1
    try:
        with path.open("rb") as file:
            decoder = codecs.getincrementaldecoder(encoding_of(file.peek(4)))()
            newlines = io.IncrementalNewlineDecoder(None, translate=True)
            while block := file.read(BLOCK_BYTES):
                text = newlines.decode(decoder.decode(block))
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise _not_text(path, line, "a NUL byte, as in a binary file or UTF-16 without a byte-order mark")
                line += text.count("\n")
                on_bytes(len(block))
                yield text
            yield newlines.decode(decoder.decode(b"", final=True), final=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line += newlines.decode(error.object[: error.start].decode(error.encoding), final=True).count("\n")
        raise _not_text(path, line, f"byte {error.object[error.start]:#04x} is not valid {error.encoding}") from error


def _not_text(path: Path, line: int, reason: str) -> InputError:
    return InputError(
        f"{path}, line {line}: {reason}. Save the file as UTF-8, or leave it out with a glob such as 'corpus/**/*.txt'."
    )
