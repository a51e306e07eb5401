"""The types of settings. Each accepts its TOML form and the bare text of a command line."""

import os
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _whole_number(value: Any) -> Any:
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 30 and number == number.to_integral_value():
            return int(number)
    return _number(value)


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    return value


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Commas = BeforeValidator(_items)
AnyCase = BeforeValidator(_lower_case)
Whole = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_whole_number), Field(ge=1, lt=2**31)]
Real = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[Real, Field(lt=1)]
Text = Annotated[str, BeforeValidator(_text), Field(min_length=1, pattern=r"^[^\x00]*$")]
