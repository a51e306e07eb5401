"""The sources of data that a setting names: paths, patterns of file names, and the weights of a mixture."""

import glob
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from meshwright.config.overrides import flatten
from meshwright.config.values import Text
from meshwright.storage.objects import ObjectPath, holds_secret


def matching(pattern: str) -> Iterator[Path]:
    """What exists is taken as it is written, be it the whole path or a folder at its start, such as `run [1]/`."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111
    known = next((part for part in (path, *path.parents) if os.path.lexists(part)), Path())
    if known == path:
        yield path
    else:
        yield from _below(known, path.relative_to(known).parts)


def _below(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """glob's own `**` follows a link back to a parent until the path is too long, and two such links for ever."""
    if "**" not in parts:
        yield from (folder / name for name in glob.iglob(os.path.join(*parts), root_dir=folder))  # noqa: PTH118, PTH207
        return
    at, seen = parts.index("**"), set()
    for top in _below(folder, parts[:at]) if at else [folder]:
        for inner, names, _ in os.walk(top, followlinks=True):
            is_new = (real := os.path.realpath(inner)) not in seen
            seen.add(real)
            names[:] = sorted(name for name in names if is_new and not name.startswith("."))
            if is_new:
                yield from _below(Path(inner), parts[at + 1 :] or ["*"])


_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,4})?\s*%?"
# In a URL, which cannot be looked up here, `year=2024` is a name.
_PATH_AND_WEIGHT = re.compile(rf"(?s)((?:s3|gs|az):/.+?(?=\s*:)|(?!(?:s3|gs|az):/).+?)\s*[:=]\s*({_NUMBER})")
_EXAMPLE = "as in web:0.7,code:0.3"
_PATH: TypeAdapter[str] = TypeAdapter(Text)


class Source(NamedTuple):
    path: str
    weight: float | None = None
    """Its share of the samples, relative to the others'. None, for all or for none, means its size."""


def sources_of(setting: str | Sequence[Source]) -> Sequence[Source]:
    return [Source(setting)] if isinstance(setting, str) else setting


def with_paths(setting: str | Sequence[Source], change: Callable[[str], str]) -> str | list[Source]:
    return change(setting) if isinstance(setting, str) else [Source(change(path), weight) for path, weight in setting]


def _read(value: Any) -> str | tuple[Source, ...]:
    if isinstance(value, str):
        value = value if holds_secret(value) else _split(value)
    if isinstance(value, str | os.PathLike | ObjectPath):
        return _path(value)
    if isinstance(value, Mapping):
        # TOML reads the bare key of `web.jsonl = 2` as two.
        table = flatten({str(key): held for key, held in value.items()})
        value = [value] if "path" in value else [{"path": path, "weight": weight} for path, weight in table.items()]
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"it must be a path, or paths with weights, {_EXAMPLE}")
    sources = tuple(map(_source, _paired(value)))
    if (bare := [path for path, weight in sources if weight is None]) and len(bare) < len(sources):
        raise ValueError(f"{bare[0]} has no weight, and others have. Give each source one, {_EXAMPLE}")
    return sources


def _split(text: str) -> Any:
    """The text of a command line as a list or a table, unless it is one path."""
    if not re.search(r"[,:=\s\[{]", text) or names_files(text):
        return text
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
        with suppress(ValueError, RecursionError):
            return json.loads(text, object_pairs_hook=_table_without_repeats)
    if "{" in text:
        raise ValueError(f"it is no path that exists, and no valid TOML. Write paths with weights {_EXAMPLE}")
    if len(words := text.replace(",", " ").split()) > 1 and all(map(_is_number, words[::2])):
        return words
    inside = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    items = [item.strip(" '\"") for item in inside.removesuffix(",").split(",")]
    return text if items == [text] and not _PATH_AND_WEIGHT.fullmatch(text) else items


def _table_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return table


def _paired(items: Sequence[Any]) -> Sequence[Any]:
    """Megatron's flat list, in which weights and paths take turns."""
    if len(items) % 2 == 0:
        for weights, paths in ((items[::2], items[1::2]), (items[1::2], items[::2])):
            if all(_is_number(weight) and not names_files(weight) for weight in weights) and not all(
                map(_is_number, paths)
            ):
                return [Source(path, weight) for path, weight in zip(paths, weights, strict=True)]
    return items


def _source(item: Any) -> Source:
    if isinstance(item, Mapping):
        if "path" not in item or item.keys() - {"path", "weight"}:
            raise ValueError(f"a source has the keys path and weight, and not {', '.join(map(str, item))}")
        path, weight = item["path"], item.get("weight")
    elif isinstance(item, list | tuple) and len(item) == 2:
        is_reversed = isinstance(item[0], int | float)
        path, weight = reversed(item) if is_reversed else item
    elif isinstance(item, str) and (match := _PATH_AND_WEIGHT.fullmatch(item)) and not names_files(item):
        path, weight = match.groups()
    else:
        path, weight = item, None
    return Source(_path(path), None if weight is None else _weight(weight, path))


def _path(value: Any) -> str:
    try:
        return _PATH.validate_python(value)
    except ValidationError as error:
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"{value!r} is not a path. Write paths with weights {_EXAMPLE}") from None
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _weight(value: Any, path: str) -> float:
    text = str(value).strip()
    weight = float(Decimal(text.rstrip("% ")) / (100 if text.endswith("%") else 1)) if _is_number(text) else 0
    if not 0 < weight < float("inf"):
        raise ValueError(f"{path} has the weight {value}. Give a number above 0, {_EXAMPLE}, or leave the source out")
    return weight


def _is_number(value: Any) -> bool:
    return isinstance(value, str | int | float) and bool(re.fullmatch(_NUMBER, str(value)))


def names_files(value: Any) -> bool:
    """As a path, a glob, or the prefix of a Megatron pair."""
    with suppress(OSError, ValueError, RuntimeError):
        return isinstance(value, str) and any(any(matching(name)) for name in (value, f"{value}.idx"))
    return False


def _write(setting: str | tuple[Source, ...]) -> str | list[dict[str, Any]]:
    if isinstance(setting, str):
        return setting
    return [{"path": path} | ({} if weight is None else {"weight": weight}) for path, weight in setting]


DataSources = Annotated[str | tuple[Source, ...], PlainValidator(_read), PlainSerializer(_write)]
