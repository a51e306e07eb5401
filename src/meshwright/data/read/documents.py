"""The documents of a file of any format, in pieces, and its records."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path

from meshwright.data.read.formats import Format, format_of, inner_suffix
from meshwright.data.read.json_records import begins_with_record, looks_like_json, read_json_records, read_json_texts
from meshwright.data.read.pieces import Piece, cut
from meshwright.data.read.records import Record
from meshwright.data.read.text import read_text_blocks
from meshwright.notices import tell

_SURELY_TEXT = (".txt", ".text", ".md")
_SNIFFED_CHARS = 2**16
_TABLES = (Format.PARQUET, Format.ARROW, Format.CSV)


def read_pieces(path: Path, text_field: str, on_bytes: Callable[[int], None]) -> Iterator[Piece]:
    """A text file is one document, and so is each record of the other formats."""
    found, blocks = format_of(path), read_text_blocks(path, on_bytes)
    if found is Format.TEXT:
        head = _head(blocks)
        blocks, has_records = chain([head], blocks), begins_with_record(head[:_SNIFFED_CHARS], text_field)
        is_text = not has_records or inner_suffix(path) in _SURELY_TEXT
        # A notebook or a source map is JSON too, and its suffix says what it is.
        if is_text and (has_records or (looks_like_json(head) and not inner_suffix(path)[1:].isalpha())):
            tell(f"warning: {path} begins with a JSON record, and is read as plain text. For records, name it .jsonl.")
        if is_text:
            yield from cut(blocks)
            return
    if found in _TABLES:
        # pyarrow takes a while to import, and most commands never need it.
        from meshwright.data.read.tables import read_table_texts

        texts = read_table_texts(path, text_field, on_bytes)
    else:
        texts = read_json_texts(path, blocks, text_field)
    text = None
    for text in texts:
        yield from cut([text])
    if text is None:
        tell(f"warning: {path} holds no records.")


def read_records(
    path: Path, names: Collection[str], text_field: str, on_bytes: Callable[[int], None]
) -> Iterator[Record]:
    """With those of the named fields that each has. What `read_pieces` takes for plain text is a record with none."""
    found, blocks = format_of(path), read_text_blocks(path, on_bytes)
    if found in _TABLES:
        from meshwright.data.read.tables import read_table_records

        return read_table_records(path, names, on_bytes)
    if found is Format.TEXT:
        head = _head(blocks)
        if inner_suffix(path) in _SURELY_TEXT or not begins_with_record(head[:_SNIFFED_CHARS], text_field):
            return iter([Record(str(path), {}, 0)])
        blocks = chain([head], blocks)
    return read_json_records(path, blocks, names)


def _head(blocks: Iterator[str]) -> str:
    head = ""
    while len(head) < _SNIFFED_CHARS and (block := next(blocks, None)) is not None:
        head += block
    return head
