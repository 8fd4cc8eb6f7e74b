"""Pydantic types for ids and filter values, which accept any Python or JSON scalar."""

import re
from decimal import Decimal
from numbers import Real
from typing import Annotated, Any
from uuid import UUID

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from engine.core.errors import InputError, format_validation_error
from engine.data.readers.values import ROUNDED_FLOAT_PATTERN, format_value


def _coerce_value(value: Any) -> Any:
    if not isinstance(value, str | bool) and isinstance(value, Real | Decimal | UUID | bytes):
        value = format_value(value)
    if isinstance(value, str):
        return value.encode().decode().strip()  # raises on lone surrogates
    return value


def _coerce_id(value: Any) -> Any:
    if type(value) is str and value.isascii():  # the common case; a query may hold thousands of ids
        return value.strip()
    text = _coerce_value(value)
    if not isinstance(value, str) and isinstance(text, str) and re.match(ROUNDED_FLOAT_PATTERN, text):
        raise ValueError(f"{text} is a float that has lost its last digits. Give the id as text")
    return text


def _coerce_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Real | Decimal | UUID | bytes) else value


_ExactFloat = Annotated[float, Field(gt=-(2**53), lt=2**53)]
Id = Annotated[str, BeforeValidator(_coerce_id, json_schema_input_type=str | int | _ExactFloat)]
Ids = Annotated[list[Id], BeforeValidator(_coerce_list, json_schema_input_type=list[Id] | Id)]
# A value of an item column. Unlike an id, it may be a large float.
_Value = Annotated[str, BeforeValidator(_coerce_value, json_schema_input_type=str | float)]
Values = Annotated[list[_Value], BeforeValidator(_coerce_list, json_schema_input_type=list[_Value] | _Value)]


def parse_ids(value: Any) -> list[str]:
    """Return `value`, which is one id or several, as a list of text."""
    try:
        return TypeAdapter(Ids).validate_python(value)
    except ValidationError as error:
        raise InputError(f"Invalid ids. {format_validation_error(error)}.") from None
