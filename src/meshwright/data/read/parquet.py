"""The texts of one column of a Parquet file."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import pyarrow
import pyarrow.parquet

from meshwright.data.read import records
from meshwright.data.read.compression import BLOCK_BYTES, BrokenCompression, compression_of, read_blocks
from meshwright.errors import InputError

_BATCH_ROWS, _BATCH_BYTES = 64, 2**22
_WIDEST_CHAR = 4
# Some writers leave text unmarked, as binary.
_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")


def read_parquet_texts(path: Path, field: str, on_bytes: Callable[[int], None]) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            # The name proves nothing: pandas' manual calls a file with compressed pages df.parquet.gzip.
            if not compression_of(file.peek(4)):
                yield from _read(file, path, field, on_bytes)
                return
        # Parquet is read from its end, so it cannot be unpacked as it is read.
        with tempfile.TemporaryFile() as unpacked:
            unpacked.writelines(read_blocks(path, lambda _: None))
            yield from _read(unpacked, path, field, on_bytes)
    except BrokenCompression as error:
        raise InputError(f"{path}: {error}.") from error
    except (OSError, pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {' '.join(str(error).split()).rstrip('.')}.") from error


def _read(file: IO[bytes], path: Path, field: str, on_bytes: Callable[[int], None]) -> Iterator[str]:
    # With a buffer, a page is held at a time, and not a whole row group.
    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    schema, rows, size = table.schema_arrow, table.metadata.num_rows, path.stat().st_size
    if schema.names.count(field) != 1:
        raise InputError(f"{path}: {records.field_problem(field, schema.names)}.")
    kind = schema.field(field).type
    if str(kind.value_type if pyarrow.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
        raise InputError(f"{path}: the field {field!r} holds {kind}, not text. Name another field, or convert it.")
    row = 0
    for batch in table.iter_batches(_batch_rows(table, path, field), columns=[field], use_threads=False):
        on_bytes(size * (row + len(batch)) // max(rows, 1) - size * row // max(rows, 1))
        for value in batch.column(field).cast(pyarrow.large_binary()).to_pylist():
            row += 1
            if value is None:
                raise InputError(f"{path}, row {row}: the field {field!r} is null, not text. Mend or remove the row.")
            try:
                text = value.decode()
            except UnicodeDecodeError as error:
                raise InputError(f"{path}, row {row}: the text is not valid UTF-8. Mend or remove the row.") from error
            if len(text) > records.MOST_CHARS:
                raise InputError(f"{path}, row {row}: {records.too_long()}.")
            yield text
    if row != rows:
        raise InputError(f"{path} is damaged: it lists {rows} rows and holds {row}. Fetch the file again.")


def _batch_rows(table: pyarrow.parquet.ParquetFile, path: Path, field: str) -> int:
    """Fewer where texts are long. Where their average is beyond the limit, they are refused unread."""
    column = [column.path for column in table.schema].index(field)
    batch_rows, first = _BATCH_ROWS, 1
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        row_bytes = group.column(column).total_uncompressed_size // max(group.num_rows, 1)
        if row_bytes > _WIDEST_CHAR * records.MOST_CHARS + _BATCH_BYTES:
            raise InputError(f"{path}, rows {first} to {first + group.num_rows - 1}: {records.too_long()}.")
        batch_rows, first = min(batch_rows, _BATCH_BYTES // (row_bytes + 1) + 1), first + group.num_rows
    return batch_rows
