"""Formatting of timestamps for reports."""

import numpy as np

from engine.core.arrays import Array

_MIN_EPOCH_SECONDS = 1e8  # 1973. A column of smaller numbers holds sequence numbers, not dates


def has_dates(times: Array) -> bool:
    """Return whether (N,) `times` are Unix timestamps."""
    return bool((np.abs(times) >= _MIN_EPOCH_SECONDS).any())


def format_timestamp(seconds: float) -> str:
    """Return Unix time `seconds` in UTC, with the time of day unless it is midnight."""
    return str(np.datetime64(int(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")


def format_date_range(times: Array) -> list[str] | None:
    """Return the first and last date of (N,) `times`, or None if they are not dates."""
    if not has_dates(times):
        return None
    return [format_timestamp(end).partition(" ")[0] for end in (np.nanmin(times), np.nanmax(times))]
