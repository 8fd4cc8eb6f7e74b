"""Readers for the pairs to predict, and for a query's ratings and events."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.core.threads import map_parallel
from engine.data.column_heuristics import is_time_candidate
from engine.data.column_names import STANDARD_NAMES
from engine.data.event_columns import find_flag_columns, find_kind_column, read_kinds_and_counts
from engine.data.list_columns import read_exploded_batches
from engine.data.readers.batches import Batch, log_read_warnings
from engine.data.readers.files import File
from engine.data.readers.sources import Partition, Source, open_partitions
from engine.data.readers.times import has_ambiguous_date, infer_day_first
from engine.data.readers.values import format_value
from engine.data.schema import PLAIN_EVENT, Schema
from engine.data.time_columns import TimeFormat, find_time_column

log = logging.getLogger("multicrit")


def is_table(value: Any) -> bool:
    """Return whether `value` is a table or file, as opposed to a sequence of Python values."""
    return not isinstance(value, list | tuple | zip)


@dataclass(frozen=True)
class Pairs:
    """P user-item pairs to predict.

    Attributes:
        users, items: (P,) ids.
        time: (P,) Unix seconds; NaN for the present.
        criteria: (P, C) known ratings of criteria; NaN for the others.
    """

    users: pa.Array
    items: pa.Array
    time: Array | None = None
    criteria: Array | None = None

    @classmethod
    def from_ids(cls, users: Any, items: Any) -> "Pairs":
        """Return the pairs of `users` and `items`, ids or lists. Without `items`, `users` is pairs."""
        if items is None:
            pairs = list(users)
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                raise InputError("Pass a list of (user, item) pairs, or a user and an item.")
            users, items = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        user_list, item_list = (
            list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else None
            for ids in (users, items)
        )
        lengths = {len(ids) for ids in (user_list, item_list) if ids is not None} or {1}
        if len(lengths) > 1:
            raise InputError(
                f"The lists of users and items differ in length: {format_names(sorted(lengths))}."
            )
        count = lengths.pop()
        return cls(_parse_ids(user_list or [users] * count), _parse_ids(item_list or [items] * count))


class _TimeReader:
    """Collects the times of a table's batches.

    A batch whose dates could be day-first or month-first is kept as text until another batch shows the order.
    If none does, the training reviews' order applies.
    """

    def __init__(self, schema: Schema, aliases: Sequence[str], allow_any_name: bool = False) -> None:
        self._schema, self._aliases, self._allow_any_name = schema, aliases, allow_any_name
        self._parts: list[Array | Batch] = []
        self._day_first: bool | None = None
        self._format = TimeFormat()
        self._other_columns = (schema.user, schema.item, *schema.ratings)

    def add_batch(self, batch: Batch) -> None:
        """Add the times of `batch`, keeping none of its other columns."""
        name = self._find_column(batch)
        if batch.start_row == 0:
            self._format = TimeFormat.from_batch(batch, name, self._other_columns)
        column, names = batch.get_column(name), [name or "", *filter(None, [self._format.clock])]
        time_batch = Batch(
            pa.table(list(map(batch.get_column, names)), names), batch.source_name, batch.start_row
        )
        is_ambiguous = False
        if self._day_first is None and has_ambiguous_date(column):
            self._day_first = infer_day_first(column)
            is_ambiguous = self._day_first is None
        self._parts.append(time_batch if is_ambiguous else self._parse(time_batch))

    def get_times(self) -> Array:
        """Return the Unix seconds of all added rows, with NaN for an empty cell."""
        if self._day_first is None and not self._schema.any_date_order:
            self._day_first = self._schema.day_first
        parts = [self._parse(part) if isinstance(part, Batch) else part for part in self._parts]
        return np.concatenate(parts)

    def _find_column(self, batch: Batch) -> str | None:
        if self._schema.time and (name := batch.find_column(self._schema.time)):
            return name
        names = (
            name
            for name in map(batch.find_column, self._aliases)
            if name and name not in self._schema.ratings
        )
        name = next((name for name in names if is_time_candidate(batch, name)), None)
        if self._allow_any_name and not batch.headerless:
            candidates = [name for name in batch.column_names if name not in self._other_columns]
            return find_time_column(batch, name, candidates)
        return name

    def _parse(self, batch: Batch) -> Array:
        return self._format.read_times(batch, batch.column_names[0], self._day_first, ", or leave it empty")


def read_pairs(source: Source, schema: Schema, dated: bool = False, given_criteria: bool = False) -> Pairs:
    """Return the pairs in `source`, a table or file with the column names of `schema`.

    Their times are read if `dated`, and their criteria if `given_criteria`. No other column is retained.
    """
    partitions = open_partitions(source)
    user_parts, item_parts, criteria_parts = [], [], []
    time_reader = _TimeReader(schema, [name for name in STANDARD_NAMES["time"] if name != "time"])
    for batch in _read_batches(partitions, schema):
        users, items = map_parallel(
            batch.read_ids, _require_columns(batch, schema, "user", "item"), len(batch)
        )
        user_parts.append(users)
        item_parts.append(items)
        if dated:
            time_reader.add_batch(batch)
        if given_criteria:
            criteria_parts.append(_read_criteria(batch, schema))
    if not user_parts:
        raise InputError(f"There are no rows in {format_names(partition.name for partition in partitions)}.")
    users, items = _concatenate_and_clear(user_parts), _concatenate_and_clear(item_parts)
    times = time_reader.get_times() if dated else None
    criteria = np.concatenate(criteria_parts) if given_criteria else None
    has_id = np.asarray(users.is_valid()) | np.asarray(items.is_valid())
    if has_id.all() or not isinstance(partitions[0], File):  # an in-memory table keeps its row alignment
        return Pairs(users, items, times, criteria)
    empty_rows = np.flatnonzero(~has_id)
    log.warning("Left out %d rows with no user or item, such as row %d.", len(empty_rows), empty_rows[0] + 1)
    times, criteria = (None if column is None else column[has_id] for column in (times, criteria))
    return Pairs(users.filter(has_id), items.filter(has_id), times, criteria)


def read_ratings(source: Source, schema: Schema) -> list[dict[str, Any]]:
    """Return one user's `Query.ratings`, oldest first, from `source`, which has the columns of `schema`."""
    ratings: list[dict[str, Any] | None] = []
    user_ids, time_reader = set(), _TimeReader(schema, ())
    for batch in _read_batches(open_partitions(source), schema):
        item_column, overall_column = _require_columns(batch, schema, "item", "overall")
        items, overall = batch.read_ids(item_column), batch.read_ratings(overall_column, schema.missing)
        is_unrated = np.asarray(items.is_valid()) & np.isnan(overall)
        batch.reject_rows(is_unrated, overall_column, "but every rating needs an overall value")
        columns = {name: batch.read_ratings(name, schema.missing) for name in schema.criteria}
        user_ids |= set(batch.read_ids(batch.find_column(schema.user, "user")).drop_null().to_pylist())
        time_reader.add_batch(batch)
        for row, item in enumerate(items.to_pylist()):
            criteria = {
                name: float(column[row]) for name, column in columns.items() if np.isfinite(column[row])
            }
            ratings.append(item and {"item": item, "overall": float(overall[row]), "criteria": criteria})
    _require_one_user("ratings", user_ids, any(ratings))
    order = np.argsort(np.nan_to_num(time_reader.get_times(), nan=-np.inf), kind="stable")  # undated first
    return list(filter(None, (ratings[row] for row in order)))


def read_events(source: Source, schema: Schema) -> list[dict[str, Any]]:
    """Return one user's `Query.events`, oldest first, from `source`. `schema` supplies its column names."""
    events: list[dict[str, Any] | None] = []
    user_ids, time_reader = set(), _TimeReader(schema, STANDARD_NAMES["time"], allow_any_name=True)
    for batch in _read_batches(open_partitions(source), schema):
        user_column, kind_column, count_column = (
            batch.find_column(*_get_aliases(schema, role)) for role in ("user", "event", "count")
        )
        [item_column], is_event = _require_columns(batch, schema, "item"), np.ones(len(batch), bool)
        items = batch.read_ids(item_column).to_pylist()
        other_columns = [
            name for name in batch.column_names if name not in (user_column, item_column, count_column)
        ]
        flags = find_flag_columns(batch, other_columns)
        if kind_column in flags:
            kind_column = None
        elif not kind_column:
            kind_column = find_kind_column(batch, item_column, other_columns, is_event)
        kinds, counts = read_kinds_and_counts(
            batch, kind_column, count_column, flags, is_event, has_options=False
        )
        # An event with no kind gets the query's default.
        has_no_kind = pc.and_(pc.equal(kinds, PLAIN_EVENT), batch.read_text(kind_column).is_null())
        user_ids |= set(batch.read_ids(user_column).drop_null().to_pylist())
        time_reader.add_batch(batch)
        kinds = pc.if_else(has_no_kind, None, kinds)
        for item, kind, count in zip(items, kinds.to_pylist(), counts.tolist(), strict=True):
            events.append({"item": item, "kind": kind, "count": count} if item and count else None)
    _require_one_user("events", user_ids, any(events))
    return list(filter(None, (events[row] for row in np.argsort(time_reader.get_times(), kind="stable"))))


def _read_batches(partitions: Sequence[Partition], schema: Schema) -> Iterator[Batch]:
    id_names = [_get_aliases(schema, role) for role in ("item", "user")]
    return (batch for partition in partitions for batch in read_exploded_batches(partition, id_names))


def _concatenate_and_clear(parts: list[pa.Array]) -> pa.Array:
    """Clearing `parts` means that only one column at a time is in memory twice."""
    column = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
    parts.clear()
    return column


def _require_columns(batch: Batch, schema: Schema, *roles: str) -> list[str]:
    log_read_warnings(batch)
    return batch.require_columns({role: _get_aliases(schema, role) for role in roles})


def _get_aliases(schema: Schema, role: str) -> tuple[str, ...]:
    return getattr(schema, role) or role, role, *STANDARD_NAMES[role]


def _read_criteria(batch: Batch, schema: Schema) -> Array:
    if not any(batch.find_column(name) for name in schema.criteria):
        raise InputError(
            f"{batch.source_name} gives no criterion. Its header has {format_names(batch.column_names)}, "
            f"and the criteria are {format_names(schema.criteria)}."
        )
    columns = [batch.read_ratings(name, schema.missing) for name in schema.criteria]
    for name, scale, values in zip(schema.criteria, schema.scales[1:], columns, strict=True):
        is_outside = (values < scale.low) | (values > scale.high)
        batch.reject_rows(is_outside, name, f"outside the scale {scale.low:g} to {scale.high:g}")
    return np.column_stack(columns)


def _require_one_user(parameter: str, user_ids: set[str], has_rows: bool) -> None:
    if len(user_ids) > 1:
        raise InputError(
            f"The {parameter} must be one user's, but they name {format_names(sorted(user_ids), 3)}."
        )
    if not has_rows:
        raise InputError(f"The table of {parameter} has no row with an item.")


def _parse_ids(values: Sequence[Any]) -> pa.Array:
    column = pa.array([format_value(value) for value in values], pa.string())
    return Batch(pa.table({"id": column}), "The list", 0).read_ids("id")
