"""Conversion of columns of any Arrow type to text, ids, tags and numbers."""

import csv
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array

_NULL_VALUES = ("na", "n/a", "nan", "null", "none", "#n/a")
WHOLE_NUMBER_PATTERN = r"^(0|-?[1-9]\d*)\.0+$"
ROUNDED_FLOAT_PATTERN = r"^-?(\d\.\d+[eE]\+?\d+|(9\d{15}|\d{17,})\.0)$"
_BINARY_RATINGS = {
    **dict.fromkeys(("false", "no", "dislike", "down", "thumbs down", "not recommended"), 0.0),
    **dict.fromkeys(("true", "yes", "like", "up", "thumbs up", "recommended"), 1.0),
}
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# A spreadsheet evaluates a cell with this prefix as a formula, unless an apostrophe escapes it.
_FORMULA = r"'*(?:[=@\t\r]|[+-].*[^\d.])"


def format_value(value: Any) -> str | None:
    """Return a Python `value` as text: 42, 42.0 and "42" are equal, and a list is joined with `|`."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        number = float(value)
        if abs(number) >= 2.0 ** (np.finfo(type(value)).nmant + 1) and math.isfinite(number):
            return np.format_float_scientific(number, trim="0")  # its last digits are lost; see `to_ids`
        return None if number != number else str(int(number) if number.is_integer() else number)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bytes):
        if (text := value.decode(errors="surrogateescape")).isprintable():
            return text
        return str(UUID(bytes=value)) if len(value) == 16 else value.hex()
    if isinstance(value, list | np.ndarray):
        return "|".join(filter(None, map(format_value, value)))
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def to_text(column: pa.Array) -> pa.Array:
    """Return `column` as trimmed text, null where empty."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return to_text(column.dictionary_decode())
    if pa.types.is_floating(data_type):  # NumPy's scalars, unlike Python's, keep the width of the column
        numbers, indices = np.unique(column.to_numpy(zero_copy_only=False), return_inverse=True)
        column = pa.array(map(format_value, numbers), pa.string()).take(indices)
    elif pa.types.is_decimal(data_type):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"^0E-\d+$", "0")
    elif data_type in (pa.binary(), pa.large_binary(), pa.binary(16)):
        encoded = column.dictionary_encode()
        column = pa.array(map(format_value, encoded.dictionary.to_pylist()), pa.string()).take(
            encoded.indices
        )
    elif not (
        pa.types.is_primitive(data_type) or data_type in (pa.string(), pa.large_string(), pa.string_view())
    ):
        column = pa.array(map(format_value, column.to_pylist()), pa.string())
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if pc.any(pc.starts_with(text, "'")).as_py():
        text = pc.replace_substring_regex(text, f"^'({_FORMULA})", r"\1")
    is_empty = pc.or_(pc.equal(text, ""), pc.equal(text, r"\N"))  # databases export NULL as \N
    return pc.if_else(is_empty, None, text) if pc.any(is_empty).as_py() else text


def to_ids(column: pa.Array) -> tuple[pa.Array, Array]:
    """Return `column` as normalized ids, and an (N,) mask of those that a float rounded, as 1.23457E+18."""
    text = to_text(column)
    if not _has_point(text):
        return text, np.zeros(len(text), bool)
    return normalize_ids(text), np.asarray(
        pc.match_substring_regex(text, ROUNDED_FLOAT_PATTERN).fill_null(False)
    )


def normalize_ids(text: pa.Array) -> pa.Array:
    """Return `text` without the fractional zeros of whole numbers: `10399.0` becomes `10399`."""
    return pc.replace_substring_regex(text, WHOLE_NUMBER_PATTERN, r"\1") if _has_point(text) else text


def _has_point(text: pa.Array) -> bool:
    """Search the data buffer, which is much faster than a regex. A sliced array may give a false positive."""
    content = text.buffers()[2]
    return content is not None and b"." in content.to_pybytes()


def to_tags(column: pa.Array) -> tuple[Array, pa.Array]:
    """Return the row index and the text of each tag in `column`, split at `|`, `,` and `;`."""
    lists = pc.split_pattern_regex(to_text(column), r"\s*[|,;]\s*")
    return pc.list_parent_indices(lists).to_numpy(), lists.flatten()


def split_list(text: str) -> list[str]:
    """Return the comma-separated values of `text`. Double quotes escape a comma."""
    return [value.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for value in row]


def escape_formulas(text: pa.Array) -> pa.Array:
    """Return `text` with spreadsheet formulas escaped. `to_text` reverses this."""
    return pc.replace_substring_regex(text, f"^({_FORMULA})", r"'\1")


def to_numbers(
    column: pa.Array, missing: Sequence[str] = (), decimal_comma: bool = False
) -> tuple[Array, Array]:
    """Parse `column` as numbers, with a comma as the decimal mark if `decimal_comma`.

    Returns:
        (N,) numbers, NaN where blank, invalid or a `missing` code; and an (N,) mask of the invalid values.
    """
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)
        is_invalid = np.isinf(numbers)
    else:
        # Ratings repeat, so each distinct value is parsed once.
        texts, indices = encode_texts(column)
        blanks = pa.array([*_NULL_VALUES, *(code.lower() for code in missing)])
        is_blank = pc.or_(texts.is_null(), pc.is_in(pc.utf8_lower(texts), blanks))
        parsed = _parse_numbers(pc.replace_substring(texts, ",", ".") if decimal_comma else texts)
        numbers = parsed[indices]
        is_invalid = (~np.isfinite(parsed) & ~np.asarray(is_blank))[indices]
    numbers[is_invalid | np.isin(numbers, _parse_numbers(pa.array(missing, pa.string())))] = np.nan
    return numbers, is_invalid


def to_binary_ratings(column: pa.Array) -> Array:
    """Return (N,) 1 where `column` has a word such as `true` or `like`, 0 for its opposite, else NaN."""
    indices = pc.index_in(pc.utf8_lower(to_text(column)), pa.array(list(_BINARY_RATINGS))).fill_null(-1)
    return np.array([*_BINARY_RATINGS.values(), np.nan])[indices.to_numpy()]


def is_mostly_numeric(numbers: Array, is_invalid: Array) -> bool:
    """Return whether finite `numbers` are at least as many as the values that `is_invalid` marks."""
    return bool(np.isfinite(numbers).sum() >= is_invalid.sum())


def encode_texts(column: pa.Array) -> tuple[pa.Array, Array]:
    """Return the distinct values of `column` as text, and each row's (N,) index into them."""
    text = column if pa.types.is_string(column.type) else to_text(column)
    encoded = text.dictionary_encode(null_encoding="encode")
    return to_text(encoded.dictionary), encoded.indices.to_numpy()


def _parse_numbers(text: pa.Array) -> Array:
    numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
    return np.asarray(numbers.to_numpy(zero_copy_only=False))
