"""Step 2, clean: convert a partition's columns to one fixed schema, in process or on Ray Data.

A clean table has these columns:

    user       text; null if anonymous
    item       text; null if the row has none
    time       seconds; NaN if unknown
    order      the row's position in the input: its partition's index, then its index in the partition
    kind       an event's kind, in lower case and NFC; null for a review
    count      how many times the event happened; 1 for a review
    forgotten  whether the row's user asked to be forgotten
    r0, r1...  the overall rating and the criteria; NaN if not rated
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.core.errors import InputError
from engine.core.threads import map_parallel
from engine.data.column_heuristics import is_criterion_candidate
from engine.data.event_columns import read_kinds_and_counts
from engine.data.forgotten import MAX_UTC_OFFSET_SECONDS, ForgottenUsers
from engine.data.layout import ROLES, Layout
from engine.data.list_columns import read_exploded_batches
from engine.data.readers.batches import Batch
from engine.data.readers.sources import Partition
from engine.data.readers.times import is_zoned
from engine.data.readers.values import normalize_ids

_ROW_BITS = 40  # the low bits of `order`, which hold the row index
_MISSING_ADVICE = ", or list it in --missing if it means 'not rated'"


@dataclass(frozen=True)
class Cleaner:
    """A callable that yields the clean tables of one partition. It is picklable, for Ray Data."""

    partition: Partition
    partition_index: int
    layout: Layout
    rating_count: int  # the number of rating columns to emit; an event table fills them with NaN
    forgotten: ForgottenUsers
    keep: Sequence[str] = ()  # columns to pass through as text, named `kept0`, `kept1`, ...

    def __call__(self) -> Iterator[pa.Table]:
        id_names = [self.layout.get_candidate_names(role) for role in ("item", "user")]
        return map_parallel(self._clean, read_exploded_batches(self.partition, id_names))

    def _clean(self, batch: Batch) -> pa.Table:
        layout, names = self.layout, self._resolve_columns(batch)
        user = batch.read_ids(names["user"])
        if layout.options.anonymous:
            user = pc.if_else(pc.is_in(user, normalize_ids(pa.array(layout.options.anonymous))), None, user)
        advice = ", or pass --time-col '' to ignore dates"
        time = layout.time_format.read_times(batch, names["time"], layout.day_first, advice)
        ratings = self._read_ratings(batch, names["overall"])
        is_event = np.isnan(ratings[0]) if ratings else np.ones(len(batch), bool)
        kinds, counts = read_kinds_and_counts(batch, names["event"], names["count"], layout.flags, is_event)
        return pa.table(
            {
                "user": user,
                "item": batch.read_ids(names["item"]),
                "time": time,
                "order": np.arange(len(batch)) + batch.start_row + (self.partition_index << _ROW_BITS),
                "kind": kinds,
                "count": counts,
                "forgotten": self._mask_forgotten_rows(batch, names, user, time),
                **{f"r{index}": values for index, values in enumerate(ratings)},
                **{f"kept{index}": batch.read_text(name) for index, name in enumerate(self.keep)},
            }
        )

    def _mask_forgotten_rows(
        self, batch: Batch, names: dict[str, str | None], user: pa.Array, time: Array
    ) -> Array:
        """(N,) true for a forgotten user's row, unless it is later than the request in every time zone."""
        if not self.forgotten.until:
            return np.zeros(len(batch), bool)
        # An older bundle may have stored the id unnormalized, as in `10399.0`.
        id_variants = [user] if (raw_ids := batch.read_text(names["user"])) == user else [user, raw_ids]
        is_covered = np.zeros(len(batch), bool)
        for ids in id_variants:
            rows = np.flatnonzero(self.forgotten.find_covered_rows(ids, np.full(len(batch), np.nan)))
            is_exact = is_zoned(batch.get_column(names["time"]).take(rows), time[rows])
            earliest_time = time[rows] - np.where(is_exact, 0, MAX_UTC_OFFSET_SECONDS)
            is_covered[rows] |= self.forgotten.find_covered_rows(ids.take(rows), earliest_time)
        return is_covered

    def _resolve_columns(self, batch: Batch) -> dict[str, str | None]:
        """Return each role's column in this batch."""
        layout = self.layout
        if batch.headerless != layout.headerless:
            raise InputError(f"Of the files, some have a header and some have none; see {batch.source_name}.")
        names = {role: batch.find_column(*layout.get_candidate_names(role)) for role in ROLES}
        if batch.start_row == 0:  # in JSON Lines some rows may lack a key, but a whole file must not
            required_roles = ("user", "item", "overall") if layout.overall else ("user", "item")
            required_names = batch.require_columns(
                {role: layout.get_candidate_names(role) for role in required_roles}
            )
            names |= zip(required_roles, required_names, strict=True)
        if layout.options.criteria is None:
            known_names = {*names.values(), *layout.unused_columns, *map(batch.find_column, layout.criteria)}
            known_names |= {*layout.flags, layout.time_format.clock}
            for name in batch.column_names:
                if name not in known_names and is_criterion_candidate(batch, name, layout.options.missing):
                    advice = (
                        "Name the criteria with --criteria" if layout.overall else "Give events with --events"
                    )
                    raise InputError(
                        f"{batch.source_name} has a numeric column {name!r} that the first rows lack. "
                        f"{advice}."
                    )
        return names

    def _read_ratings(self, batch: Batch, overall_name: str | None) -> list[Array]:
        """Return `width` (N,) columns. A row with no overall rating is an event, so its criteria are NaN."""
        layout, columns = self.layout, list[Array]()
        for index, name in enumerate(layout.ratings):
            batch_name = name if index else overall_name or name
            values = batch.read_ratings(batch_name, layout.options.missing, _MISSING_ADVICE)
            if scale := layout.options.get_scale(name):
                low, high = scale
                advice = f"A column gets its own scale with --scale '{batch_name}=LOW:HIGH'"
                if layout.has_fixed_scales:
                    advice = "A wider scale requires retraining"
                problem = f"outside the scale {low:g}:{high:g}. Correct it{_MISSING_ADVICE}. {advice}"
                batch.reject_rows((values < low) | (values > high), batch_name, problem)
            if index:
                values[np.isnan(columns[0])] = np.nan
            columns.append(values)
        return columns or [np.full(len(batch), np.nan)] * self.rating_count


def mask_excluded_rows(table: pa.Table) -> dict[str, Array]:
    """Return (N,) disjoint masks of the rows to exclude from the clean `table`, by reason."""
    has_no_item = np.asarray(table["item"].is_null())
    is_forgotten = np.asarray(table["forgotten"])
    is_blank = has_no_item & np.asarray(table["user"].is_null()) & np.asarray(table["kind"].is_valid())
    return {
        "no item": has_no_item & ~is_blank,
        "no user, item or rating": is_blank,
        "a user who asked to be forgotten": is_forgotten & ~has_no_item,
        "a count of 0": (np.asarray(table["count"]) == 0) & ~is_forgotten & ~has_no_item,
    }


def drop_excluded_rows(table: pa.Table) -> pa.Table:
    """Return the clean `table` without the rows that `unusable` marks."""
    is_excluded = np.any(list(mask_excluded_rows(table).values()), axis=0)
    return table.filter(~is_excluded) if is_excluded.any() else table


def get_rating_column(table: pa.Table, index: int) -> Array:
    """Return the (N,) ratings in column `index` of the clean `table`; 0 is the overall rating."""
    return np.asarray(table[f"r{index}"].to_numpy())


def get_row_index(order: Array) -> Array:
    """Return each row's index within its partition, from its `order`."""
    return order & ((1 << _ROW_BITS) - 1)


def get_partition_index(order: Array) -> Array:
    """Return the index of each row's partition, from its `order`."""
    return order >> _ROW_BITS


def describe_row(order: int, partition_names: Sequence[str]) -> str:
    """Return "row 3 of reviews.csv" for a row's `order`, with the name from `partition_names`."""
    partition, row = divmod(order, 1 << _ROW_BITS)
    return f"row {row + 1} of {partition_names[partition]}"
