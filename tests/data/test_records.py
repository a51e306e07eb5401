import csv
import gzip
import io
import json
import random
import struct
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from meshwright.data.read import compression, pieces, records, tables
from meshwright.data.read.documents import read_pieces
from meshwright.errors import InputError

TEXTS = ['a "quoted" \\ line\r\nand {[more', "", "naïve 数据 🙂\u2028\x85\0", "some words " * 9, " "]
RECORDS = [{"id": -1.5e3, "text": text, "meta": {"text": [None, True]}} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
zstd = zstandard.ZstdCompressor(write_checksum=True).compress


def parquet(column, names=("text",), **options):
    table = pyarrow.table([column] * len(names), names=list(names))
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), row_group_size=2, **options)
    return buffer.getvalue()


def arrow(column, write=pyarrow.ipc.new_stream):
    table = pyarrow.table({"id": range(len(column)), "text": column})
    with write(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def table_text(texts, **dialect):
    """From Python's own writer."""
    csv.writer(buffer := io.StringIO(newline=""), **dialect).writerows([("id", "text"), *enumerate(texts)])
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def documents(name, content, field="text"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = [""]
        for piece in read_pieces(tmp_path / name, field, lambda _: None):
            found[-1] += piece.text
            found += [""] * piece.last
        return found[:-1]

    return documents


SAVED = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "LINES.NDJSON": LINES.rstrip(),
    "no suffix": LINES,
    "raw.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "windows.jsonl": ("\n" + LINES.replace("\n", "\r\n \t\r\n")).encode("utf-16"),
    "joined.jsonl": "".join("\ufeff" + json.dumps(record) for record in RECORDS),
    "spread.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=1).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS),
    "a.JSONL.GZ": gzip.compress(LINES.encode()),
    "members.json.gz": b"".join(gzip.compress(bytes([byte])) for byte in LINES.encode("utf-16")),
    "unnamed.jsonl": gzip.compress(LINES.encode()),
    "frames.zst": zstd(LINES[:50].encode()) + zstd(b"") + zstd(LINES[50:].encode()),
    "pzstd.jsonl.zstd": struct.pack("<III", 0x184D2A50, 4, 0) + zstd(LINES.encode()),
    "a.parquet": parquet(TEXTS, ("id", "text")),
    "large.PARQUET": parquet(pyarrow.array(TEXTS, pyarrow.large_string())),
    "categories.parquet": parquet(pyarrow.array(TEXTS).dictionary_encode()),
    "binary.parquet": parquet([text.encode() for text in TEXTS]),
    "pages.parquet.gzip": parquet(TEXTS, compression="gzip"),
    "packed.parquet.zst": zstd(parquet(TEXTS)),
    "stream.arrow": arrow(TEXTS),
    "file.feather": arrow(pyarrow.array(TEXTS, pyarrow.large_string()), pyarrow.ipc.new_file),
    "a.csv": table_text(TEXTS),
    "excel.CSV": table_text(TEXTS, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "wide.csv": table_text(TEXTS).encode("utf-16"),
    "a.tsv.gz": gzip.compress(table_text(TEXTS, delimiter="\t", lineterminator="\n").encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_documents_however_they_are_saved_and_read(read, monkeypatch, name):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 20)
    for block_bytes in (1, 5, 33, 2**16):
        monkeypatch.setattr(compression, "BLOCK_BYTES", block_bytes)
        assert read(name, SAVED[name]) == TEXTS


def test_the_text_field_can_be_named(read):
    assert read("a.jsonl", '{"text": 1, "a.b": "x"}', "a.b") == ["x"]
    assert read("a.parquet", parquet(["x"], ("a.b",)), "a.b") == ["x"]


def test_json_lines_without_a_suffix_or_the_field_are_not_taken_for_text(read):
    with pytest.raises(InputError, match="no field 'body'"):
        read("part-0.gz", gzip.compress(LINES.encode()), "body")


def test_text_stays_text(read, capsys):
    assert read("a.txt.zst", zstd(b"one\r\n\r\ntwo")) == ["one\n\ntwo"]
    assert read("a.ipynb", '{"cells": [{"text": "x"}]}') == ['{"cells": [{"text": "x"}]}']
    assert not capsys.readouterr().err
    assert read("a.txt", LINES) == [LINES]
    assert "a.txt begins with a JSON record" in capsys.readouterr().err
    assert read("part-1", '[{"content": "x"}]') == ['[{"content": "x"}]']
    assert "part-1 begins with a JSON record" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", "\n"), ("a.json", " [ ] "), ("a.parquet", parquet(pyarrow.array([], "string")))]
)
def test_a_file_without_records_is_mentioned(read, capsys, name, content):
    assert read(name, content) == []
    assert f"{name} holds no records" in capsys.readouterr().err


@pytest.mark.parametrize("block_bytes", [3, 2**16])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"body": "x", "id": 1}', "no field 'text', only 'body', 'id'.*--text-field"),
        ('{"text": null}', "'text' is null"),
        ('{"text": ' + "9" * 5000 + "}", "'text' is a number"),
        ('{"text": ["a"]}', "'text' is an array"),
        ('{"text": "a", "te\\u0078t": "b"}', "given 2 times"),
        ('{"text": "a\\ud83d b"}', r"\\ud83d, half of a surrogate pair"),
        ("null", "the record is null"),
        ('{"text": "a', "not valid JSON"),
        ('{"text": "a"', "not valid JSON.* on line [34]"),
        ("{'text': 'a'}", "not valid JSON"),
        ('{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "deeper than the limit of 100"),
        ('{"x": ' + "[" * 200_000, "deeper than the limit of 100"),
    ],
    ids=lambda value: value[:25],
)
def test_a_bad_record_is_named_by_file_and_line(read, monkeypatch, record, message, block_bytes):
    monkeypatch.setattr(compression, "BLOCK_BYTES", block_bytes)
    good = '{"text": "fine"}'
    for content in (f"{good}\r\n\r\n{record}\n{good}\n", f"[\n{good},\n{record},\n{good}]"):
        with pytest.raises(InputError, match=rf"a\.json, line 3: .*{message}"):
            read("a.json", content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["a",\n"b"', "the array is cut short"),
        ('["a",\n', "not valid JSON, or is cut short"),
        ('["a",\n]', "not valid JSON"),
        ('["a"\n"b"]', "needs ',' or ']'"),
        ('["a"]\n["b"]', "more follows the array"),
        ('"a"\n,"b"', "not valid JSON"),
    ],
)
def test_refuses_a_broken_array(read, content, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read("a.json", content)


def test_the_limits_are_exact(read, monkeypatch):
    monkeypatch.setattr(records, "MOST_CHARS", 500)
    monkeypatch.setattr(compression, "BLOCK_BYTES", 7)
    assert read("a.json", '{"text": "' + "[" * 200 + '", "x": ' + "[" * 99 + "]" * 99 + "}") == ["[" * 200]
    monkeypatch.setattr(records, "MOST_STRUCTURE_CHARS", 20)
    assert read("a.json", '{"text":"' + '\\"' * 50 + '","x":' + "1" * 15 + "}") == ['"' * 50]
    with pytest.raises(InputError, match="limit of 20 characters outside its strings"):
        read("a.json", '{"text":"\\\\","x":' + "1" * 16 + "}")
    assert read("a.json", json.dumps(["x" * 498] * 3)) == ["x" * 498] * 3
    with pytest.raises(InputError, match=r"line 1: .*limit of 500 characters"):
        read("a.json", json.dumps(["x" * 499]))
    with pytest.raises(InputError, match=r"row 2: .*limit of 500 characters"):
        read("a.parquet", parquet(["x" * 500, "x" * 501]))
    with pytest.raises(InputError, match=r"rows 3 to 3: .*limit of 500 characters"):
        read("a.parquet", parquet(["", "", "x" * 2**23]))


@pytest.mark.parametrize("name", ["a.json.gz", "a.json.zst"])
def test_an_endless_record_is_refused_without_being_held(read, monkeypatch, name):
    monkeypatch.setattr(records, "MOST_CHARS", 2**18)
    pack = gzip.compress if name.endswith("gz") else zstd
    content = pack(b'{"text": "') + pack(b"x" * 2**20) * 1000
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="longer than the limit"):
            read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "pack"), [("a.txt.gz", gzip.compress), ("a.txt.zst", zstd)])
def test_no_cut_or_flipped_bit_in_a_compressed_file_loses_text_in_silence(read, name, pack):
    first, second = pack(b"one\n" * 9), pack(b"two\n" * 9)
    whole, rng = first + second, random.Random(0)
    for content in [whole[:end] for end in range(len(whole)) if end != len(first)] + [whole + b"junk"]:
        with pytest.raises(InputError, match=name):
            read(name, content)
    for place in range(len(whole)):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << rng.randrange(8)
        try:
            assert read(name, flipped) == ["one\n" * 9 + "two\n" * 9]
        except InputError:
            continue


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (parquet(["a", "b", None]), "row 3: the field 'text' is null"),
        (parquet([b"a", b"\xff"]), "row 2: the text is not valid UTF-8"),
        (parquet([1]), "holds int64"),
        (parquet(["a"], ("body",)), "no field 'text', only 'body'"),
        (parquet(["a"], ("text", "text")), "given 2 times"),
        (parquet(["a"])[:-3], "as Parquet"),
        (parquet(["mesh"], compression="none", write_page_checksum=True).replace(b"mesh", b"mash"), "CRC"),
        (gzip.compress(parquet(["a"]))[:-3], "cut short"),
        (b"", "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_bad_parquet(read, content, message):
    with pytest.raises(InputError, match=rf"a\.parquet.*{message}"):
        read("a.parquet", content)


def test_no_cell_of_a_csv_is_taken_for_a_number_or_a_null(read, monkeypatch):
    monkeypatch.setattr(tables, "CSV_BLOCK_BYTES", 32)
    texts = ["007", "1e3", "NA", "null", "true"] * 9
    assert read("a.csv", table_text(texts) + "not a number,last") == [*texts, "last"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;text\n1;a\n", "another separator"),
        ("a.csv", "id,body\n1,a\n", "no field 'text', only 'id', 'body'"),
        ("a.csv", "id,text\n1,a,b\n", "Expected 2 columns, got 3"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: a cell opens a quote"),
        ("a.tsv", 'text\nfine\n"Hello," she said\n', "line 3: a cell opens a quote"),
        ("a.csv", b"text\ncaf\xe9\n", "row 1: the text is not valid UTF-8"),
        ("a.csv", "", "Empty CSV"),
        ("a.arrow", arrow(["a", None]), "row 2: the field 'text' is null"),
        ("a.arrow", arrow([[1], [2]]), "holds list"),
        ("a.arrow", arrow(TEXTS)[:-30], "as Arrow"),
    ],
    ids=range(10),
)
def test_refuses_a_bad_table(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)
