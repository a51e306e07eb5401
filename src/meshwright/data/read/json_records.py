"""JSON records and their texts. They may stand one to a line, spread over lines, or in one array: the content tells."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from meshwright.data.read import records
from meshwright.errors import InputError

# Objects become tuples of pairs, which keeps repeated keys. The values of numbers are never needed.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=len, parse_float=len)
# Files that were joined with `cat` have byte-order marks between their records.
_CONTENT = re.compile(r"[^\s\ufeff]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?')
_OPENING = re.compile(r'\s*(?:\[\s*)?(?=\{\s*")')
T = TypeVar("T")
_LONGEST_ATOM = len(r"\ud83d\ude42")
_QUOTED = 12
_KINDS = {type(None): "null", bool: "true or false", list: "an array", tuple: "an object"}
_TOO_DEEP = f"the record is nested deeper than the limit of {records.DEEPEST} levels"


def read_json_texts(path: Path, blocks: Iterator[str], field: str) -> Iterator[str]:
    return _read(_Cursor(path, blocks), lambda cursor: cursor.take_text(field))


def read_json_records(path: Path, blocks: Iterator[str], names: Collection[str]) -> Iterator[records.Record]:
    """With those of the named fields that each has."""
    return _read(_Cursor(path, blocks), lambda cursor: cursor.take_record(names))


def _read(cursor: "_Cursor", take: Callable[["_Cursor"], T]) -> Iterator[T]:
    if cursor.peek() != "[":
        while cursor.peek():
            yield take(cursor)
        return
    cursor.skip()
    if cursor.peek() != "]":
        yield take(cursor)
        while cursor.peek() == ",":
            cursor.skip()
            yield take(cursor)
    if (found := cursor.peek()) != "]":
        raise cursor.refusal(f"the array needs ',' or ']', not {found!r}" if found else "the array is cut short")
    cursor.skip()
    if cursor.peek():
        raise cursor.refusal("more follows the array. A file holds one array of records, or one record to a line")


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text))


def begins_with_record(text: str, field: str) -> bool:
    """For a file whose name does not say JSON. `text` is its beginning, and may end inside the record."""
    if not (start := _OPENING.match(text)):
        return False
    try:
        record, end = _DECODER.raw_decode(text, start.end())
    except json.JSONDecodeError as error:
        return _may_go_on(error) and json.dumps(field, ensure_ascii=False) in text
    except RecursionError:
        return False
    return any(name == field for name, _ in record) or text.startswith('\n{"', end)


class _Cursor:
    """A place in a text of which only the current record is held."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self._held, self._at, self._first_line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it. At the end there is none."""
        while not (match := _CONTENT.search(self._held, self._at)):
            self._at = len(self._held)
            if not self._read_more():
                return ""
        self._at = match.start()
        return match[0]

    def skip(self) -> None:
        self._at += 1

    def take_text(self, field: str) -> str:
        record, end = self._parse()
        if isinstance(record, tuple):
            values = [value for name, value in record if name == field]
            if len(values) != 1:
                raise self.refusal(records.field_problem(field, [name for name, _ in record]))
            text = values[0]
        else:
            text = record
        if not isinstance(text, str):
            what = f"the field {field!r}" if isinstance(record, tuple) else "the record"
            raise self.refusal(f"{what} is {_KINDS.get(type(text), 'a number')}, not text. Mend or remove the record")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.refusal(records.half_a_pair(error)) from error
        self._at = end
        return text

    def take_record(self, names: Collection[str]) -> records.Record:
        _, end = self._parse()
        try:
            record = json.loads(self._held[self._at : end], object_pairs_hook=self._object)
        except ValueError as error:
            raise self.refusal("a number is too long to be read. Put it in quotes") from error
        fields = {name: record[name] for name in names if name in record} if isinstance(record, dict) else {}
        found = records.Record(f"{self._path}, line {self._line_of(self._at)}", fields, end - self._at)
        self._at = end
        return found

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise self.refusal(records.field_problem(Counter(names).most_common(1)[0][0], names))
        return fields

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self._path}, line {self._line_of(self._at)}: {problem}.")

    def _parse(self) -> tuple[Any, int]:
        self.peek()
        while True:
            try:
                record, end = _DECODER.raw_decode(self._held, self._at)
                break
            except RecursionError:
                raise self.refusal(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                problem = f"{error.msg.removesuffix(' at')} on line {self._line_of(error.pos)}"
                around = self._held[max(0, error.pos - _QUOTED) : error.pos + _QUOTED]
                if _may_go_on(error):
                    self._check_size(len(self._held))
                if not (_may_go_on(error) and self._read_more()):
                    raise self.refusal(
                        f"the record is not valid JSON, or is cut short ({problem}, near {around!a})"
                    ) from None
        self._check_size(end)
        brackets = self._held.count("{", self._at, end) + self._held.count("[", self._at, end)
        if brackets > records.DEEPEST and _is_too_deep(record):
            raise self.refusal(_TOO_DEEP)
        return record, end

    def _check_size(self, end: int) -> None:
        size, most = end - self._at, records.MOST_STRUCTURE_CHARS
        if size > records.MOST_CHARS:
            raise self.refusal(records.too_long())
        if size > most and size - sum(s.end() - s.start() for s in _STRING.finditer(self._held, self._at, end)) > most:
            raise self.refusal(
                f"the record has more than the limit of {most:,} characters outside its strings. "
                "If it wraps the records, save their array alone"
            )

    def _read_more(self) -> bool:
        """Doubles what is held of a record, up to the limit, so that parsing it anew each time stays linear."""
        self._first_line = self._line_of(self._at)
        parts = [self._held[self._at :]]
        wanted, added = min(len(parts[0]), records.MOST_CHARS - len(parts[0])), 0
        while added <= wanted and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            added += len(block)
        self._held, self._at = "".join(parts), 0
        return added > 0

    def _line_of(self, place: int) -> int:
        return self._first_line + self._held.count("\n", 0, place)


def _may_go_on(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - _LONGEST_ATOM


def _is_too_deep(record: Any) -> bool:
    level = [record] if isinstance(record, tuple | list) else []
    for _ in range(records.DEEPEST):
        values = (item[1] if isinstance(held, tuple) else item for held in level for item in held)
        if not (level := [value for value in values if isinstance(value, tuple | list)]):
            return False
    return True
