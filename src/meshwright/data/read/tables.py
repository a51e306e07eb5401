"""The rows of a Parquet, Arrow or CSV file, or the texts of one column, as pyarrow reads them."""

import csv
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow
import pyarrow.csv
import pyarrow.parquet

from meshwright.config.files import encoding_of
from meshwright.data.read import records
from meshwright.data.read.compression import BLOCK_BYTES, BrokenCompression, compression_of, read_blocks
from meshwright.data.read.formats import Format, format_of, inner_suffix, refuse_lfs_pointer
from meshwright.errors import InputError

_BATCH_ROWS, _BATCH_BYTES = 64, 2**22
_WIDEST_CHAR = 4
CSV_BLOCK_BYTES = 2**24
_CSV_FORM = "The first row names the columns, with commas between the cells of a .csv, and tabs in a .tsv."
# Some writers leave text unmarked, as binary.
_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")

_Batches = Iterator[tuple[pyarrow.RecordBatch, float]]
"""Each with the share of the file that is done after it."""
_Choose = Callable[[pyarrow.Schema], list[str]]
"""The columns to read."""
T = TypeVar("T")


def read_table_texts(path: Path, field: str, on_bytes: Callable[[int], None]) -> Iterator[str]:
    def choose(schema: pyarrow.Schema) -> list[str]:
        _check_separator(schema, path, [field, *(form[0] for form in records.CONVERSATION_FORMS)])
        _check_column(schema, path, field)
        return [field]

    return _read(path, choose, lambda batch, row: _texts(batch.column(field), path, field, row), on_bytes)


def read_table_records(path: Path, names: Collection[str], on_bytes: Callable[[int], None]) -> Iterator[records.Record]:
    """With those of the named fields that are not null. A table that holds no conversations is refused unread."""

    def choose(schema: pyarrow.Schema) -> list[str]:
        _check_separator(schema, path, names)
        chosen = [name for name in schema.names if name in names]
        for name in (name for name in chosen if chosen.count(name) > 1):
            raise InputError(f"{path}: {records.field_problem(name, chosen)}.")
        if not records.conversation_form(dict.fromkeys(chosen, True)):
            raise InputError(f"{path} lacks the columns of a conversation. {records.ONE_KIND}.")
        return chosen

    def convert(batch: pyarrow.RecordBatch, rows_before: int) -> Iterator[records.Record]:
        for row, fields in enumerate(batch.to_pylist(), rows_before + 1):
            yield records.Record(f"{path}, row {row}", _as_json(fields), batch.nbytes // len(batch))

    return _read(path, choose, convert, on_bytes)


def _as_json(value: Any) -> Any:
    """Without nulls, for a struct has one for each key that only other rows have."""
    if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):
        value = dict(value)  # Arrow's map.
    if isinstance(value, dict):
        return {key: _as_json(held) for key, held in value.items() if held is not None}
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return [_as_json(item) for item in value] if isinstance(value, list) else value


def _read(
    path: Path,
    choose: _Choose,
    convert: Callable[[pyarrow.RecordBatch, int], Iterable[T]],
    on_bytes: Callable[[int], None],
) -> Iterator[T]:
    """`convert` takes a batch, and the number of rows before it."""
    found, row, done = format_of(path), 0, 0
    read = {Format.PARQUET: _parquet_batches, Format.ARROW: _arrow_batches, Format.CSV: _csv_batches}[found]
    try:
        size = path.stat().st_size
        with _unpacked(path) as file:
            for batch, share in read(file, path, choose):
                yield from convert(batch, row)
                on_bytes(int(size * share) - done)
                row, done = row + len(batch), int(size * share)
    except BrokenCompression as error:
        raise InputError(f"{path}: {error}.") from error
    except (OSError, pyarrow.ArrowException, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")[:300]
        if "straddl" in reason:
            reason = f"a row exceeds {CSV_BLOCK_BYTES:,} bytes. Save it as JSON Lines"
        form = f" {_CSV_FORM}" * (found is Format.CSV)
        raise InputError(f"Cannot read {path} as {found.value}: {reason}.{form}") from error


@contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """A table is not read once from its beginning to its end, so it cannot be unpacked as it is read."""
    # The name proves nothing: pandas' manual calls a file with compressed pages df.parquet.gzip.
    refuse_lfs_pointer(path, _head(path))
    if not compression_of(_head(path)):
        yield path
        return
    with tempfile.NamedTemporaryFile() as unpacked:
        unpacked.writelines(read_blocks(path, lambda _: None))
        unpacked.flush()
        yield Path(unpacked.name)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _open(path: Path) -> pyarrow.NativeFile:
    """By name, pyarrow would look for a URL and a compression."""
    return pyarrow.OSFile(os.fsencode(path))


def _check_separator(schema: pyarrow.Schema, path: Path, names: Collection[str]) -> None:
    is_one_cell = format_of(path) is Format.CSV and len(schema) == 1 and schema.names[0] not in names
    if is_one_cell and set(names) & set(re.split(r"\W+", schema.names[0])):
        raise InputError(f"{path} has another separator than its suffix says. {_CSV_FORM}")


def _check_column(schema: pyarrow.Schema, path: Path, field: str) -> None:
    if schema.names.count(field) != 1:
        raise InputError(f"{path}: {records.field_problem(field, schema.names)}.")
    kind = schema.field(field).type
    if str(kind.value_type if pyarrow.types.is_dictionary(kind) else kind) not in _TEXT_TYPES:
        raise InputError(f"{path}: the field {field!r} holds {kind}, not text. Name another field, or convert it.")


def _texts(column: pyarrow.Array, path: Path, field: str, rows_before: int) -> Iterable[str]:
    for row, scalar in enumerate(column.cast(pyarrow.large_binary()), rows_before + 1):
        if (value := scalar.as_py()) is None:
            raise InputError(f"{path}, row {row}: the field {field!r} is null, not text. Mend or remove the row.")
        try:
            text = value.decode()
        except UnicodeDecodeError as error:
            raise InputError(f"{path}, row {row}: the text is not valid UTF-8. Mend or remove the row.") from error
        if len(text) > records.MOST_CHARS:
            raise InputError(f"{path}, row {row}: {records.too_long()}.")
        yield text


def _arrow_batches(file: Path, path: Path, choose: _Choose) -> _Batches:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    is_stream, handle, done = not _head(file).startswith(b"ARROW1"), _open(file), 0
    table = pyarrow.ipc.open_stream(handle) if is_stream else pyarrow.ipc.open_file(handle)
    columns = choose(table.schema)
    for batch in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
        # These files have no checksum, and a damaged offset would be followed out of its buffer.
        (chosen := batch.select(columns)).validate(full=True)
        done += batch.nbytes
        yield chosen, min(1, done / handle.size())


def _csv_batches(file: Path, path: Path, choose: _Choose) -> _Batches:
    encoding, size = encoding_of(_head(file)).replace("utf-8-sig", "utf8"), file.stat().st_size
    delimiter = "\t" if inner_suffix(path) == ".tsv" else ","

    def open_csv(columns: list[str]) -> pyarrow.csv.CSVStreamingReader:
        return pyarrow.csv.open_csv(
            _open(file),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=CSV_BLOCK_BYTES, encoding=encoding),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(columns, pyarrow.large_binary()), include_columns=columns
            ),
        )

    columns, done = choose(pyarrow.schema((name, pyarrow.large_binary()) for name in open_csv([]).schema.names)), 0
    _check_quotes(file, path, delimiter)
    # The other columns are not converted, so a type that their first rows suggest cannot fail later.
    for batch in open_csv(columns):
        done += batch.nbytes
        yield batch, min(1, done / size)


def _check_quotes(file: Path, path: Path, delimiter: str) -> None:
    """pyarrow drops a stray pair of quotes, and takes all that follows an open one for one cell."""
    csv.field_size_limit(max(csv.field_size_limit(), CSV_BLOCK_BYTES))
    with file.open(encoding=encoding_of(_head(file)), errors="replace", newline="") as lines:
        rows, line = csv.reader(lines, delimiter=delimiter, strict=True), 1
        try:
            for _ in rows:
                line = rows.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a cell opens a quote that does not end with it ({error}). If the file is whole, "
                "save it with its quotes escaped, or as JSON Lines."
            ) from error


def _parquet_batches(file: Path, path: Path, choose: _Choose) -> _Batches:
    # With a buffer, a page is held at a time, and not a whole row group.
    table = pyarrow.parquet.ParquetFile(
        _open(file), buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    columns, row, rows = choose(table.schema_arrow), 0, table.metadata.num_rows
    for batch in table.iter_batches(_batch_rows(table, path, columns), columns=columns, use_threads=False):
        row += len(batch)
        yield batch, row / max(rows, 1)
    if row != rows:
        raise InputError(f"{path} is damaged: it lists {rows} rows and holds {row}. Fetch the file again.")


def _batch_rows(table: pyarrow.parquet.ParquetFile, path: Path, columns: Collection[str]) -> int:
    """Fewer where texts are long. Where their average is beyond the limit, they are refused unread."""
    leaves = [i for i, leaf in enumerate(table.schema) if leaf.path in columns or leaf.path.split(".")[0] in columns]
    batch_rows, first = _BATCH_ROWS, 1
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        row_bytes = sum(group.column(leaf).total_uncompressed_size for leaf in leaves) // max(group.num_rows, 1)
        if row_bytes > _WIDEST_CHAR * records.MOST_CHARS + _BATCH_BYTES:
            raise InputError(f"{path}, rows {first} to {first + group.num_rows - 1}: {records.too_long()}.")
        batch_rows, first = min(batch_rows, _BATCH_BYTES // (row_bytes + 1) + 1), first + group.num_rows
    return batch_rows
