"""Parsing of columns of any Arrow type as times."""

import re
from collections import defaultdict
from contextlib import suppress
from datetime import tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.readers.values import encode_texts, to_numbers, to_text
from engine.data.readers.zones import AMBIGUOUS_ZONE, split_zones

_DAY_AND_MONTH = r"(?:^|\s)(?P<first>\d{1,2})[/.-](?P<second>\d{1,2})[/.-]\d{2,4}\b"
_DIGIT_FORMATS = {"%Y%m%d": 8, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
_MAX_SECONDS = 1e11  # the year 5138. Larger Unix times are in milli-, micro- or nanoseconds
DAY_SECONDS = 86_400
MIN_UNIX_SECONDS = 1e8  # 1973. A number outside these bounds is only an ordinal
MAX_UNIX_SECONDS = 4.2e9  # 2103
SERIAL_RANGE = (30_000, 60_000)  # a spreadsheet's days since 1900, for the years 1982 to 2064
CLOCK_PATTERN = r"^\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[\pL.]{1,5})?( ?[+-]\d\d(:?\d\d)?)?$"
_MIN_TEXT_SECONDS = -3e10  # the year 1019. The parser gives a date with no year the year 1
_MONTH_AND_SHORT_YEAR = re.compile(r"(?P<month>[A-Za-z]{3,9})\.?(?P<mark>[-/ ]| ?')(?P<year>\d\d)")
_LOG_DATE = re.compile(r"^\[?(\d\d/[A-Za-z]{3}/\d{4}):([^\]]*)\]?$")  # of the Common Log Format
_NO_DATE = rf"{CLOCK_PATTERN}|^\D*$|^\d\d? ?[AaPp][Mm]$"  # the parser would supply today's date


def to_times(
    column: pa.Array, day_first: bool | None = None, allow_any_order: bool = False
) -> tuple[Array, Array]:
    """Parse dates as seconds since 1970. Other numbers are unchanged.

    Args:
        column: N values.
        day_first: whether 03/04/2024 is in April; None to infer it from the column.
        allow_any_order: whether to accept dates whose day-month order is unknown or contradicts `day_first`.

    Returns:
        (N,) times, NaN where blank or invalid; and an (N,) mask of the invalid values.
    """
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _to_seconds(column), np.zeros(len(column), bool)
    with suppress(pa.ArrowException):
        column[:8].cast(pa.float64(), safe=False)  # fail early: a failing cast still tries every row
        numbers, is_invalid = to_numbers(column.cast(pa.float64(), safe=False))
        times = convert_numeric_times(numbers)
        return times, is_invalid | (np.isnan(times) != np.isnan(numbers))
    for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowException):
            column[:8].cast(timestamp_type)
            return to_times(column.cast(timestamp_type))
    texts, indices = encode_texts(column)
    numbers, is_text = to_numbers(texts)
    times = convert_numeric_times(numbers)
    day_first = infer_day_first(texts) if day_first is None else day_first
    times[is_text] = _parse_dates(texts.filter(is_text), bool(day_first))
    if not allow_any_order:
        first, second = _extract_day_and_month(texts)
        times[first != second if day_first is None else (second if day_first else first) > 12] = np.nan
    is_filled = is_text | np.isfinite(numbers)
    return times[indices], (is_filled & np.isnan(times))[indices]


def _parse_dates(texts: pa.Array, day_first: bool) -> Array:
    """(N,) seconds since 1970; NaN for text that is not a date with a year."""
    seconds = _parse_with_format(texts, "ISO8601")
    pending = np.flatnonzero(np.isnan(seconds))
    if not len(pending):
        return seconds
    texts_and_zones = split_zones(_expand_short_years(texts.take(pending).to_pylist()))
    local_texts = pa.array([_LOG_DATE.sub(r"\1 \2", text) for text, _ in texts_and_zones], pa.string())
    local_seconds = _parse_with_format(local_texts, "ISO8601")
    is_year_first = np.asarray(pc.match_substring_regex(local_texts, r"^\d{4}"))
    for rows, is_day_first in ((is_year_first, False), (~is_year_first, day_first)):
        rows = rows & np.isnan(local_seconds)
        local_seconds[rows] = _parse_with_format(local_texts.filter(rows), "mixed", is_day_first)
    local_seconds[local_seconds < _MIN_TEXT_SECONDS] = np.nan
    rows_by_zone = defaultdict[tzinfo, list[int]](list)
    for row, (_, zone) in enumerate(texts_and_zones):
        if zone is not None:
            rows_by_zone[zone].append(row)
    for zone, zone_rows in rows_by_zone.items():
        local_seconds[zone_rows] = _convert_to_utc(local_seconds[zone_rows], zone)
    seconds[pending] = local_seconds
    return seconds


def _parse_with_format(texts: pa.Array, date_format: str, day_first: bool = False) -> Array:
    import pandas as pd

    dated = pc.if_else(pc.match_substring_regex(texts, _NO_DATE), None, texts).to_pandas()
    parsed = pd.to_datetime(dated, format=date_format, dayfirst=day_first, utc=True, errors="coerce")
    return _to_seconds(pa.array(parsed))


def _convert_to_utc(local_seconds: Array, zone: tzinfo) -> Array:
    """A local time that occurs twice, at the end of daylight saving time, is the earlier instant."""
    if (offset := zone.utcoffset(None)) is not None:
        return local_seconds - offset.total_seconds()
    local = pa.array(local_seconds * 1e6, from_pandas=True).cast(pa.int64(), safe=False)
    local = local.cast(pa.timestamp("us"))
    return _to_seconds(pc.assume_timezone(local, str(zone), ambiguous="earliest", nonexistent="earliest"))


def _expand_short_years(texts: list[str]) -> list[str]:
    """Rewrite `Jan-24` as `Jan 2024` if some value shows that such numbers are years and not days."""
    matches = [_MONTH_AND_SHORT_YEAR.fullmatch(text) for text in texts]
    if not any(match and ("'" in match["mark"] or not 1 <= int(match["year"]) <= 31) for match in matches):
        return texts
    return [
        f"{match['month']} {19 if match['year'] >= '69' else 20}{match['year']}" if match else text
        for text, match in zip(texts, matches, strict=True)
    ]


def explain_invalid_date(value: pa.Array, day_first: bool | None) -> str:
    """Return why `to_times` cannot parse the one-element array `value` with `day_first`, and the fix."""
    text = to_text(value)[0].as_py() or ""
    if zone := AMBIGUOUS_ZONE.search(text):
        return f"whose time zone {zone[0]} has several meanings. Write its offset, such as +05:30"
    if _MONTH_AND_SHORT_YEAR.fullmatch(text):
        return "which is ambiguous: the number may be a day or a year. Write the year with four digits"
    if has_ambiguous_date(value):
        order = "either" if day_first is None else "another"
        return f"whose day and month may be in {order} order. Write it year first"
    return "not a date. Correct it"


def to_clock_seconds(column: pa.Array) -> tuple[Array, Array]:
    """Return `column`'s times of day, such as `6:40 PM`, as (N,) seconds, and a mask of invalid values."""
    texts, indices = encode_texts(column)
    is_clock = pc.match_substring_regex(texts, CLOCK_PATTERN).fill_null(False)
    seconds, _ = to_times(pc.binary_join_element_wise("1970-01-01", pc.if_else(is_clock, texts, None), " "))
    numbers, is_text = to_numbers(texts)
    return seconds[indices], (np.isnan(seconds) & (is_text | np.isfinite(numbers)))[indices]


def is_zoned(column: pa.Array, times: Array) -> Array:
    """Return an (N,) mask of `column`'s zoned and Unix times. `times` holds its (N,) parsed seconds."""
    if pa.types.is_timestamp(column.type):
        return np.full(len(column), column.type.tz is not None)
    texts, indices = encode_texts(column)
    numbers, _ = to_numbers(texts)
    has_zone = np.array([zone is not None for _, zone in split_zones(texts.fill_null("").to_pylist())], bool)
    return has_zone[indices] | (abs(_rescale_unix_times(numbers)[indices] - times) < 1)


def convert_numeric_times(numbers: Array) -> Array:
    """Return (N,) seconds from `numbers` such as 20241101, or Unix times in any unit; NaN if invalid."""
    finite = numbers[np.isfinite(numbers)]
    for date_format, digit_count in _DIGIT_FORMATS.items():
        year_unit = 10 ** (digit_count - 4)
        if 2 * np.count_nonzero((finite >= 1900 * year_unit) & (finite < 2300 * year_unit)) > len(finite):
            text = pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.string())
            times = _to_seconds(pc.strptime(text, date_format, "s", error_is_null=True))
            if np.isfinite(times).sum() > 0.8 * len(finite):  # a counter in that range is rarely a date
                return times
    return _rescale_unix_times(numbers)


def _rescale_unix_times(numbers: Array) -> Array:
    for _ in range(3):
        if (is_large := np.abs(numbers) >= _MAX_SECONDS).any():
            numbers = np.where(is_large, numbers / 1000, numbers)
    return numbers


def convert_serial_dates(times: Array, bounds: tuple[float, float] = SERIAL_RANGE) -> Array:
    """Return (N,) `times` with spreadsheet serial dates within `bounds`, such as 45433, as Unix seconds."""
    is_serial = (times > bounds[0]) & (times < bounds[1])
    return np.where(is_serial, ((times - 25_569) * DAY_SECONDS).round(), times) if is_serial.any() else times


def infer_day_first(column: pa.Array) -> bool | None:
    """Return whether the dates in `column` put the day first; None if they do not determine it."""
    day_first, month_first = ((part > 12).any() for part in _extract_day_and_month(column))
    return None if day_first == month_first else bool(day_first)


def has_ambiguous_date(column: pa.Array) -> bool:
    """Return whether `column` has a date such as 03/04/2024, whose value depends on the day-month order."""
    return bool(np.not_equal(*_extract_day_and_month(column)).any())


def _extract_day_and_month(column: pa.Array) -> list[Array]:
    """The first two numbers of each date such as 03/04/2024; 0 for any other value."""
    if pa.types.is_primitive(column.type):
        return [np.zeros(len(column))] * 2
    parts = pc.extract_regex(to_text(column), _DAY_AND_MONTH).flatten()
    return [part.cast(pa.int8()).fill_null(0).to_numpy() for part in parts]


def _to_seconds(column: pa.Array) -> Array:
    micros = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False)
    return np.asarray(micros.to_numpy(zero_copy_only=False) / 1e6)
