"""Parsing of formatted prices and counts, such as `$120`, `1,250` and `1.250,50 €`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.readers.values import encode_texts, to_numbers

AMBIGUOUS_MARK_MESSAGE = "whose separator may mark decimals or thousands. Pass --decimal '.' or --decimal ','"
_CURRENCY = r"(?P<currency>[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|kr\.?|zł)"
_DIGITS = r"^-?\d[\d.,]*$"


def to_amounts(
    column: pa.Array, decimal: str | None, prefers_point: bool, is_typed: bool = False
) -> tuple[Array, Array, Array]:
    """Parse amounts, inferring from the whole column whether `1,250` has decimals or thousands.

    Args:
        column: N values.
        decimal: the decimal mark; None to infer it.
        prefers_point: whether the source implies a decimal point, as a comma-separated file does.
        is_typed: whether the source has typed cells, whose plain numbers always have a decimal point.

    Returns:
        (N,) numbers and an (N,) mask of invalid values, as `to_numbers`; and an (N,) mask of ambiguous ones.
    """
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return *to_numbers(column), np.zeros(len(column), bool)
    texts, indices = encode_texts(column)
    currencies = pc.extract_regex(texts, f"^-?{_CURRENCY} ?\\d|\\d\\pZ?{_CURRENCY}$").drop_null()
    currencies = pc.binary_join_element_wise(currencies.field(0), currencies.field(1), "").unique()
    if len(currencies) == 1:  # amounts in several currencies cannot be compared
        texts = pc.utf8_trim_whitespace(pc.replace_substring(texts, currencies[0].as_py(), ""))
    texts = pc.replace_substring_regex(texts, r"[\pZ'\x{2019}](\d{3})\b", r"\1")
    as_point, is_invalid = to_numbers(texts)  # the values if the decimal mark is a point
    is_plain = not len(currencies) and not pc.any(pc.match_substring(texts, ",")).as_py()
    if is_plain and prefers_point and (is_typed or decimal != ","):
        return as_point[indices], is_invalid[indices], np.zeros(len(column), bool)
    as_comma = np.where(as_point % 1 == 0, as_point, np.nan)
    has_mark = pc.match_substring_regex(texts, r",|\.\d{3}\b")
    for index in np.flatnonzero(pc.and_(has_mark, pc.match_substring_regex(texts, _DIGITS)).fill_null(False)):
        text = texts[index].as_py()
        as_point[index], as_comma[index] = _parse_decimal(text, "en"), _parse_decimal(text, "de")
    comma_votes = np.isnan(as_point).sum() - np.isnan(as_comma).sum()
    is_undecided = decimal is None and comma_votes == 0
    is_ambiguous = (as_point != as_comma) & np.isfinite(as_point + as_comma) & is_undecided
    if prefers_point:  # only money stays ambiguous, since it rarely has three decimals
        is_ambiguous &= (abs(as_point) < abs(as_comma)) & bool(len(currencies))
    uses_comma = decimal == "," or (decimal is None and comma_votes > 0)
    preferred, alternative = (as_comma, as_point) if uses_comma else (as_point, as_comma)
    numbers = np.where(np.isnan(preferred), alternative, preferred)
    return numbers[indices], (is_invalid & np.isnan(numbers))[indices], is_ambiguous[indices]


def _parse_decimal(text: str, locale: str) -> float:
    from babel.numbers import parse_decimal

    try:
        return float(parse_decimal(text, locale, strict=True))
    except (ValueError, ArithmeticError):
        return np.nan
