"""The text of the small files that users hand us."""

import codecs
import json
from itertools import islice
from pathlib import Path
from typing import Any

from meshwright.errors import InputError

_MOST_MIB = 64
# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins with `head`: what its byte-order mark says, else UTF-8."""
    return next((codec for mark, codec in _ENCODING_BY_MARK.items() if head.startswith(mark)), "utf-8-sig")


def read_text(path: Path) -> str:
    try:
        # In pieces, because a pipe has no size to ask for.
        with path.open("rb") as file:
            raw = b"".join(islice(iter(lambda: file.read(2**16), b""), 16 * _MOST_MIB + 1))
        if len(raw) > _MOST_MIB * 2**20:
            raise InputError(f"{path} is larger than {_MOST_MIB} MiB, too large for a file of its kind.")
        return raw.decode(encoding_of(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {error.encoding} text. Save the file as UTF-8.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
