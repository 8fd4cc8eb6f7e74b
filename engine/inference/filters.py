"""Evaluation of filter conditions on the item table.

Per-item arrays have I + 1 elements. The last, at index -1, is for an unknown item, which has no values.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.data.readers.values import to_tags
from engine.inference.column_index import ColumnIndex, parse_numbers
from engine.inference.query import Condition

_COMPARISONS = {
    "less_or_equal": operator.le,
    "greater_or_equal": operator.ge,
    "less_than": operator.lt,
    "greater_than": operator.gt,
}
MAX_SUGGESTED_VALUES = 10  # the unknown values of one query that get suggestions


class UnknownValue(NamedTuple):
    """A filter value that no item has."""

    column: str
    value: str
    is_tag: bool


class FilterMisses(NamedTuple):
    failed_filters: Array  # (I + 1,) bitmasks, in which bit n is set if the item fails condition n
    distance: Array  # (I + 1,) 2 for each failed condition, falling to 1 near a bound of its range


class ItemFilters:
    """The item table, with an index of each column that is built on first use."""

    def __init__(self, catalogue: pa.Table, item_count: int) -> None:
        self._column_names, self._item_count = catalogue.column_names, item_count
        self._get_column = cache(lambda name: catalogue[name].combine_chunks())
        self._get_numbers = cache(lambda name: np.append(self._get_column(name), np.nan))
        self._get_index = cache(self._build_index)

    def require_column(self, name: str, parameter: str) -> None:
        """Raise an InputError about the query's `parameter` unless the item table has the column `name`."""
        if name not in (names := self._column_names):
            hint = (
                f"Its columns are {format_names(names)}." if names else "Train with --items to add columns."
            )
            raise InputError(
                f"Invalid {parameter}: the item table has no column {format_names([name])}. {hint}"
            )

    def validate(self, conditions: Mapping[str, Condition]) -> list[UnknownValue]:
        """Return the values in `conditions` that no item has. Raise InputError for an invalid condition."""
        unknown_values: list[UnknownValue] = []
        for name, condition in conditions.items():
            self.require_column(name, "filter")
            is_numeric = pa.types.is_floating(self._get_column(name).type)
            if not is_numeric and _get_bounds(condition):
                raise InputError(f"The column {name!r} holds text, so it cannot be filtered by a range.")
            for values, is_tag, _ in _get_membership_tests(condition):
                if is_numeric and not is_tag and np.isnan(parse_numbers(values)).any():
                    raise InputError(f"The column {name!r} holds numbers, not {format_names(values)}.")
                missing = self._get_index(name, is_tag).find_unknown(values)
                unknown_values += (UnknownValue(name, value, is_tag) for value in missing)
        return list(dict.fromkeys(unknown_values))

    def suggest_values(self, unknown_values: Sequence[UnknownValue]) -> list[dict[str, Any]]:
        """Return the `column`, the `value` and the `nearest` existing values of each of `unknown_values`."""
        return [
            {
                "column": column,
                "value": value,
                "nearest": self._get_index(column, is_tag).find_nearest(value)
                if index < MAX_SUGGESTED_VALUES
                else [],
            }
            for index, (column, value, is_tag) in enumerate(unknown_values)
        ]

    def compute_mask(self, conditions: Mapping[str, Condition]) -> Array:
        """Return an (I + 1,) mask of the items that meet all `conditions`."""
        mask = np.ones(self._item_count + 1, bool)
        for name, condition in conditions.items():
            for values, is_tag, is_negated in _get_membership_tests(condition):
                has_value = self._get_index(name, is_tag).compute_mask(values)
                mask &= ~has_value if is_negated else has_value
            for comparison, bound in _get_bounds(condition).items():
                mask &= _COMPARISONS[comparison](self._get_numbers(name), bound)
        return mask

    def compute_misses(self, conditions: Mapping[str, Condition]) -> FilterMisses:
        """Return which of `conditions` each item fails, and by how much."""
        failed_filters, distance = np.zeros(self._item_count + 1, np.int64), np.zeros(self._item_count + 1)
        for bit, (name, condition) in enumerate(conditions.items()):
            fails, proximity = ~self.compute_mask({name: condition}), 0.0
            if bounds := list(_get_bounds(condition).values()):
                values = self._get_numbers(name)
                gap = np.abs(values[:, None] - bounds).min(1) / (np.nanstd(values) or 1)
                proximity = np.nan_to_num(1 / (1 + gap))
            failed_filters |= fails << np.int64(bit)
            distance += fails * (2 - proximity)
        return FilterMisses(failed_filters, distance)

    def get_group_codes(self, name: str) -> Array:
        """Return (I + 1,) codes that are equal for equal values in the column `name`; -1 for no value."""
        return np.append(self._get_index(name, False).codes, -1)

    def _build_index(self, name: str, is_tag: bool) -> ColumnIndex:
        column = self._get_column(name)
        items, cells = to_tags(column) if is_tag else (np.arange(self._item_count), column)
        return ColumnIndex(self._item_count, items, cells)


def _get_membership_tests(condition: Condition) -> Iterator[tuple[list[str], bool, bool]]:
    """Yield each list of values in `condition`, whether they are tags, and whether the test is negated."""
    tests = (condition.one_of, False, False), (condition.none_of, False, True), (condition.has, True, False)
    return ((values, is_tag, is_negated) for values, is_tag, is_negated in tests if values is not None)


def _get_bounds(condition: Condition) -> dict[str, float]:
    return {name: bound for name in _COMPARISONS if (bound := getattr(condition, name)) is not None}
