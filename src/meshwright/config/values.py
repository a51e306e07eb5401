"""The types of settings. Each accepts its TOML form and the bare text of a command line."""

import os
import re
import sys
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from meshwright.config.batch_ramp import RAMP_SPELLING
from meshwright.config.units import parse_duration, parse_tokens
from meshwright.storage.objects import ObjectPath, holds_secret, is_url

_LONGEST_NAME, _LONGEST_PATH = 255, 4000
# `pathlib` has made one slash of two by the time that some paths come here.
_ANY_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")
NULL = "null"
"""It stands for JSON's null, which TOML lacks."""


def _number(value: Any) -> Any:
    if isinstance(value, bool) or (
        isinstance(value, str | float) and str(value).lower().lstrip("+-") in ("nan", "inf")
    ):
        raise ValueError("it must be a finite number")
    # Papers and web pages print a true minus sign, or a dash.
    return re.sub(r"[\u2010-\u2013\u2212]", "-", value) if isinstance(value, str) else value


def _whole_number(value: Any) -> Any:
    if isinstance(value, str):
        if re.fullmatch(r"[1-9][0-9]{0,2}\.000", value):
            raise ValueError(
                f"the point could mark thousands or decimals. Write {value.replace('.', '')} or {value[:-4]}"
            )
        if thousands := re.fullmatch(r"([0-9]{1,9}) ?[kK]", value):
            raise ValueError(
                f"k could mean 1000 or 1024. Write {int(thousands[1]) * 1000} or {int(thousands[1]) * 1024}"
            )
        if re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3}){1,6}", value):
            return int(value.replace(",", ""))
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 30 and number == number.to_integral_value():
            return int(number)
    return _number(value)


def _tokens(value: Any) -> Any:
    if not isinstance(value, str) or not value.strip()[-1:].isalpha():
        return _whole_number(value)
    try:
        return parse_tokens(value)
    except ValueError as error:
        raise ValueError(f"it {error}") from None


def _ramp_entry(value: Any) -> str:
    text = re.sub(r"\s*:\s*", ":", str(value))
    if not re.fullmatch(r"[1-9][0-9]{0,9}:[1-9][0-9]{0,9}", text):
        raise ValueError(f"each entry is a batch size and its last step. {RAMP_SPELLING}")
    return text


def _items(value: Any) -> Any:
    if isinstance(value, str):
        inside = re.sub(r"(?s)^[\[(](.*)[\])]$", r"\1", value.strip()).strip().removesuffix(",")
        return [item.strip(" '\"") for item in inside.split(",")] if inside else []
    return [value] if isinstance(value, int) else value


def _text(value: Any) -> Any:
    if value == "" or (isinstance(value, str) and "\0" in value):
        raise ValueError("it must not be empty or hold a NUL character")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, ObjectPath) or (isinstance(value, str) and (is_url(value) or holds_secret(value))):
        value = str(ObjectPath.parse(str(value)))
    if isinstance(value, str):
        try:
            value.encode(sys.getfilesystemencoding())
        except UnicodeEncodeError as error:
            raise ValueError(
                f"it is not {error.encoding} text. Use a UTF-8 name, and a locale such as C.UTF-8"
            ) from None
        if os.path.expanduser(value).startswith("~"):  # noqa: PTH111
            raise ValueError("it begins with ~ and names no user's home; for your own, write ~/")
        if any(len(os.fsencode(part)) > _LONGEST_NAME for part in value.split("/")) or len(value) > _LONGEST_PATH:
            raise ValueError("it is too long for a path")
    return value


def refuse_url(path: str) -> str:
    if _ANY_URL.match(path):
        raise ValueError("it is a URL, and must be a folder on this machine")
    return path


def _folder_or_url(name: str) -> str:
    if not is_url(name) and _ANY_URL.match(name):
        raise ValueError("it is a URL, and only those of s3://, gs:// and az:// are understood")
    return name


def step_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _steps(value: Any) -> str:
    text = re.sub(r"\s*-\s*", "-", str(_number(value)))
    if not re.fullmatch(r"[1-9][0-9]{0,9}(-[1-9][0-9]{0,9})?", text) or not step_range(text):
        raise ValueError("it must be a step from 1 on, or a first and a last step, as in 350-360")
    return text


def _named(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+(\.\w+)*", value):
        raise ValueError("it must be written as package.module:name, without a path or .py")
    return value


def _duration(value: Any) -> str:
    parse_duration(str(value))
    return str(value)


def _cadence(value: Any) -> int | str:
    value = _lower_case(_whole_number(str(value) if isinstance(value, float) else value))
    if value in ("auto", "never") or (isinstance(value, int) and value > 0):
        return value if isinstance(value, int) else str(value)
    try:
        return _duration(value)
    except ValueError:
        raise ValueError("it must be auto, never, a number of steps, or a duration such as 30m") from None


def _switch(value: Any) -> bool | str:
    if _lower_case(value) == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("it must be auto, true or false") from None


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(each) for each in value]
    if value is not None and not isinstance(value, bool | int | float | str):
        raise ValueError(f"{value} is no value of JSON. Put it in quotes")
    return NULL if value is None else _number(value) if isinstance(value, float) else value


def _config_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("it takes keys of config.json, as in model.config.rope_theta=5e5. A file is a model.source")
    return _storable(value)


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Commas = BeforeValidator(_items)
AnyCase = BeforeValidator(_lower_case)
Whole = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_whole_number), Field(ge=1, lt=2**31)]
Tokens = Annotated[int, BeforeValidator(_tokens), Field(ge=1, lt=2**62)]
Ramp = Annotated[tuple[Annotated[str, BeforeValidator(_ramp_entry)], ...], Commas]
"""`BatchSizes` reads it."""
Real = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[Real, Field(lt=1)]
Text = Annotated[str, BeforeValidator(_text)]
Folder = Annotated[Text, AfterValidator(refuse_url)]
FolderOrUrl = Annotated[Text, AfterValidator(_folder_or_url)]
Steps = Annotated[str, BeforeValidator(_steps)]
"""One step or a run of steps; `step_range` reads it."""
Named = Annotated[str, BeforeValidator(_named)]
"""A function or a class of the user's own."""
Patterns = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Commas]
"""Of the names of parameters or modules."""
Duration = Annotated[str, BeforeValidator(_duration)]
"""Kept as the user wrote it; `parse_duration` gives the seconds."""
ConfigOverrides = Annotated[dict[str, Any], BeforeValidator(_config_keys)]
Switch = Annotated[bool | Literal["auto"], BeforeValidator(_switch)]
Cadence = Annotated[int | str, BeforeValidator(_cadence)]
