"""A file's bytes as clean text, a block at a time."""

import codecs
import io
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from meshwright.config.files import encoding_of
from meshwright.data.read.compression import BrokenCompression, read_blocks
from meshwright.errors import InputError

_LONGEST_MARK = 4


def read_text_blocks(path: Path, on_bytes: Callable[[int], None]) -> Iterator[str]:
    """The file's text without a byte-order mark and with LF line ends."""
    line, head, blocks = 1, b"", read_blocks(path, on_bytes)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        while len(head) < _LONGEST_MARK and (block := next(blocks, b"")):
            head += block
        decoder = codecs.getincrementaldecoder(encoding_of(head))()
        for block in chain([head], blocks):
            text = newlines.decode(decoder.decode(block))
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise _not_text(path, line, "a NUL byte, as in a binary file or UTF-16 without a byte-order mark")
            line += text.count("\n")
            yield text
        yield newlines.decode(decoder.decode(b"", final=True), final=True)
    except BrokenCompression as error:
        raise InputError(f"{path}, line {line}: {error}.") from error
    except UnicodeDecodeError as error:
        line += newlines.decode(error.object[: error.start].decode(error.encoding), final=True).count("\n")
        raise _not_text(path, line, f"byte {error.object[error.start]:#04x} is not valid {error.encoding}") from error


def _not_text(path: Path, line: int, reason: str) -> InputError:
    return InputError(
        f"{path}, line {line}: {reason}. Save the file as UTF-8, or leave it out with a glob such as 'corpus/**/*.txt'."
    )
