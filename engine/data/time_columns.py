"""Selection of the columns that hold a row's date and time of day, and their parsing."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array
from engine.core.errors import format_names
from engine.data.column_names import normalize_name, to_words
from engine.data.readers.batches import Batch
from engine.data.readers.nested import is_list_type
from engine.data.readers.times import (
    DAY_SECONDS,
    MAX_UNIX_SECONDS,
    MIN_UNIX_SECONDS,
    SERIAL_RANGE,
    convert_serial_dates,
    to_clock_seconds,
    to_times,
)
from engine.data.readers.values import to_numbers, to_text

log = logging.getLogger("multicrit")

_SAMPLE_SIZE = 200
_DATE_TEXT = re.compile(
    r"^.{0,30}(\d{4}[-/]\d\d?|\d{4}\.\d\d?\.\d|\d\d?[-/]\d\d?[-/]\d\d|\d\d?\.\d\d\.\d\d"
    r"|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*[-/ .,]+\d)"
)
_TIME_WORDS = re.compile(r"date|time|\b(at|on|ts|dt|dat|day|when|epoch|unix|created)\b")
# Dates that describe the user or the item, not the interaction.
_ATTRIBUTE_WORDS = re.compile(
    r"birth|\b(dob|born|since|join|joined|opened|founded)\b|releas|premier|launch|publication|sign ?up"
    r"|regist|expir|^(user|author|customer|member|account|item|product) (created|creation|added|updated)"
)
# Among several columns of dates, the earliest pattern that matches exactly one decides.
_PREFERRED_WORDS = (
    r"\b(review|rat(ed|ing)|event|interaction|click|view(ed)?\b|watch|listen)",
    r"purchas|\b(order(ed)?|invoice|transaction|booking|booked|sale)\b(?!.*(deliver|ship|approv|cancel))",
    r"\b(creat|post|submit|publish|sent|start|added)",
    r"\b(updat|modif)",
)
_CLOCK_NAME = re.compile(
    r"(event|order|review|rating|transaction|purchase|invoice|sale|local|utc|created)?"
    r"(time|timestamp|timeofday|clock|hour|hourofday)(utc|local)?|uhrzeit|zeit|heure|hora|ora"
)


@dataclass(frozen=True)
class TimeFormat:
    """The format of a time column, as detected in the first batch.

    Attributes:
        clock: the column with the time of day, if the time column holds only dates.
        is_serial: whether numbers are spreadsheet serial dates (days since 1900).
    """

    clock: str | None = None
    is_serial: bool = False

    @classmethod
    def from_batch(cls, batch: Batch, name: str | None, excluded: Sequence[str] = ()) -> "TimeFormat":
        """Return the format of column `name` of `batch`. The columns in `excluded` have other roles."""
        if name is None:
            return cls()
        is_serial = _has_serial_dates(batch, name)
        clocks = [
            other
            for other in batch.column_names
            if other not in (name, *excluded) and _is_clock(batch, other, name)
        ]
        if not clocks or not _has_whole_days(_sample_times(batch, name)):
            return cls(None, is_serial)
        return cls(min(clocks, key=_is_hour_name), is_serial)

    def read_times(self, batch: Batch, name: str | None, day_first: bool | None, advice: str) -> Array:
        """Return (N,) seconds from column `name` of `batch`, with `day_first`. `advice` ends an error."""
        times = batch.read_times(name, day_first, advice)
        if self.is_serial:  # every number, so that the order holds past SERIAL_RANGE
            times = convert_serial_dates(times, (0, MIN_UNIX_SECONDS))
        if self.clock:
            seconds, is_invalid = _read_clock(batch.get_column(self.clock), self.clock)
            batch.reject_rows(is_invalid, self.clock, f"not a time of day. Correct it{advice}")
            times = times + np.where(times % DAY_SECONDS == 0, np.nan_to_num(seconds), 0)
        return times


def find_time_column(batch: Batch, standard_name: str | None, candidates: Sequence[str]) -> str | None:
    """Choose the column that dates the interactions.

    Args:
        batch: the first rows.
        usual_name: the column that has a standard name for a time, if any.
        candidates: the columns that have no role yet.

    Returns:
        `standard_name`, unless another column gives the same days with a time of day. Without it, the only
        column of dates, or the one that its name marks as the interaction's. Otherwise None.
    """
    if standard_name and not _has_whole_days(days := _sample_times(batch, standard_name)):
        return standard_name
    names = [name for name in candidates if name != standard_name and _has_dates(batch, name)]
    if standard_name:
        return next(
            (name for name in names if _is_refinement(_sample_times(batch, name), days)), standard_name
        )
    for pattern in ("", *_PREFERRED_WORDS):
        if len(matches := [name for name in names if re.search(pattern, to_words(name))]) == 1:
            return find_time_column(batch, matches[0], names)
    for name in names:  # such as `order_date` beside `order_time`
        if len(names) == 2 and (precise_name := find_time_column(batch, name, names)) != name:
            return precise_name
    if names:
        log.warning(
            "The columns %s all hold dates, so none is used. Name one with --time-col.", format_names(names)
        )
    return None


def _sample_column(batch: Batch, name: str) -> pa.Array:
    """Sample the whole batch, since its first rows may be blank or all on one day."""
    step = -(-len(batch) // _SAMPLE_SIZE)
    return batch.get_exact_column(name).take(np.arange(0, len(batch), step)).combine_chunks()


def _sample_times(batch: Batch, name: str) -> Array:
    times, _ = to_times(_sample_column(batch, name), allow_any_order=True)
    return convert_serial_dates(times) if _has_serial_dates(batch, name) else times


def _has_serial_dates(batch: Batch, name: str) -> bool:
    """Whole numbers under a name such as `time` or `step` may be a counter, and stay as they are."""
    numbers, is_text = to_numbers(_sample_column(batch, name))
    numbers = numbers[np.isfinite(numbers)]
    low, high = SERIAL_RANGE
    if is_text.any() or not len(numbers) or not low < numbers.min() <= numbers.max() < high:
        return False
    return bool((numbers % 1).any() or re.search(r"date|stamp|\b(at|on|day)$", to_words(name)))


def _has_dates(batch: Batch, name: str) -> bool:
    words = to_words(name)
    if _ATTRIBUTE_WORDS.search(words) or re.search(r"\bid\b", words) or not normalize_name(name):
        return False
    column = batch.get_exact_column(name)
    if is_list_type(column.type):
        return False
    has_time_name = bool(_TIME_WORDS.search(words))
    first_values = column[: 10 * _SAMPLE_SIZE].drop_null()[:_SAMPLE_SIZE].to_pylist()
    if not has_time_name and not any(_DATE_TEXT.search(str(value)[:100]) for value in first_values):
        return False  # this skips the date parser for most columns
    sample = _sample_column(batch, name)
    numbers, is_text = to_numbers(sample)
    if is_text.any():
        texts = to_text(sample).filter(is_text).to_pylist()
        date_count = sum(len(text) <= 100 and bool(_DATE_TEXT.search(text)) for text in texts)
        return date_count >= 0.9 * len(texts) and _is_plausible(batch, name, is_text)
    is_number = np.isfinite(numbers)
    return bool(is_number.any() and has_time_name) and _is_plausible(batch, name, is_number)


def _is_plausible(batch: Batch, name: str, is_filled: Array) -> bool:
    times = _sample_times(batch, name)[is_filled]
    return bool(((times > MIN_UNIX_SECONDS) & (times < MAX_UNIX_SECONDS)).mean() >= 0.9)


def _has_whole_days(times: Array) -> bool:
    times = times[np.isfinite(times)]
    return bool((times > MIN_UNIX_SECONDS).any() and not (times % DAY_SECONDS).any())


def _is_refinement(times: Array, days: Array) -> bool:
    """Whether `times` fall on `days`, in some time zone, and have a time of day."""
    is_near = (times - days > -DAY_SECONDS * 0.6) & (times - days < DAY_SECONDS * 1.6)
    return bool(is_near.sum() >= 0.95 * np.isfinite(days).sum()) and not _has_whole_days(times)


def _is_clock(batch: Batch, name: str, date_name: str) -> bool:
    """A `watch_time` or `checkin_time` beside a `date` is not that date's time of day."""
    if not _CLOCK_NAME.fullmatch(normalize_name(name)) and normalize_name(name) != re.sub(
        "date|day", "time", normalize_name(date_name)
    ):
        return False
    seconds, is_invalid = _read_clock(_sample_column(batch, name), name)
    return bool(np.isfinite(seconds).sum() > 4 * is_invalid.sum())


def _is_hour_name(name: str) -> bool:
    return "hour" in normalize_name(name)


def _read_clock(column: pa.Array, name: str) -> tuple[Array, Array]:
    """As `to_clock_seconds`, with numbers as hours or, as spreadsheets store them, fractions of a day."""
    seconds, is_invalid = to_clock_seconds(column)
    numbers = to_numbers(column)[0] * (3600 if _is_hour_name(name) else DAY_SECONDS)
    is_number = (numbers >= 0) & (numbers < DAY_SECONDS)
    return np.where(is_number, numbers.round(), seconds), is_invalid & ~is_number
