"""Statistics of clean blocks. Summaries are additive, so no process needs every row."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.core.threads import map_parallel
from engine.data.clean import drop_excluded_rows, get_rating_column, mask_excluded_rows
from engine.data.replays import sum_event_hashes
from engine.data.scale import MAX_LEVELS

_MERGE_EVERY = 32


ExcludedRows = dict[str, tuple[int, int]]  # by reason: how many rows, and the `order` of the first


@dataclass(frozen=True)
class ColumnSummary:
    """One rating column, over the rows that rate it.

    Attributes:
        values: (V,) distinct and sorted; past what any scale has, only the lowest and highest.
        counts: (V,) the rows with each.
        lowest, highest: the extreme value, and the `order` of its first row.
        moments: (3, 3) sums of products of 1, this column and the overall rating.
        at_zero: the same over the rows where this column is 0.
    """

    values: Array
    counts: Array
    lowest: tuple[float, int]
    highest: tuple[float, int]
    moments: Array
    at_zero: Array

    @classmethod
    def from_values(cls, column: Array, overall: Array, order: Array) -> "ColumnSummary":
        """Summarise N rows.

        Args:
            column, overall: (N,) this column and the overall rating; NaN where not rated.
            order: (N,) the rows' clean `order`.

        Returns:
            The summary.
        """
        if not (is_rated := np.isfinite(column)).all():
            column, overall, order = column[is_rated], overall[is_rated], order[is_rated]
        lowest, highest = (np.inf, 0), (-np.inf, 0)
        if len(column):
            lowest, highest = (
                (column[index], int(order[index])) for index in (column.argmin(), column.argmax())
            )
        value_counts = _keep_extremes(*map(np.asarray, pc.value_counts(column).flatten()))
        is_zero = column == 0
        return cls(
            *value_counts,
            lowest,
            highest,
            _compute_moments(column, overall),
            _compute_moments(column[is_zero], overall[is_zero]),
        )

    def __add__(self, other: "ColumnSummary") -> "ColumnSummary":
        return ColumnSummary(
            *_keep_extremes(np.append(self.values, other.values), np.append(self.counts, other.counts)),
            min(self.lowest, other.lowest),
            max(self.highest, other.highest, key=lambda extreme: (extreme[0], -extreme[1])),
            self.moments + other.moments,
            self.at_zero + other.at_zero,
        )

    def exclude_zeros(self) -> "ColumnSummary":
        """Return a summary whose moments exclude the rows where this column is 0."""
        return replace(self, moments=self.moments - self.at_zero, at_zero=0 * self.at_zero)

    @property
    def count(self) -> int:
        return int(self.moments[0, 0])

    @property
    def correlation(self) -> float:
        """With the overall rating; 0 where either is constant."""
        covariance = self.covariance
        product = covariance[0, 0] * covariance[1, 1]
        return float(covariance[0, 1] / np.sqrt(product)) if product > 1e-12 else 0.0

    @property
    def means(self) -> Array:
        """Of this column and the overall rating."""
        return self.moments[0, 1:] / max(self.count, 1)

    @property
    def covariance(self) -> Array:
        return self.moments[1:, 1:] / max(self.count, 1) - np.outer(self.means, self.means)


@dataclass(frozen=True)
class Summary:
    """The ids, counts and rating statistics of some clean blocks."""

    row_count: int  # usable ones
    users: pa.Table  # `id` and its `count` of rows
    items: pa.Array
    columns: list[ColumnSummary]
    kind_counts: Counter[str]  # the rows of each kind of event
    left_out: ExcludedRows
    event_hash_sums: Counter[int]  # by file index, as `sum_event_hashes` gives them
    anonymous_event_count: int

    @property
    def review_count(self) -> int:
        return self.row_count - self.kind_counts.total()


def summarise_block(table: pa.Table, rating_count: int) -> Summary:
    """Return the summary of the clean block `table`, which has `rating_count` rating columns."""
    left_out = {
        reason: (int(rows.sum()), pc.min(table["order"].filter(rows)).as_py())
        for reason, rows in mask_excluded_rows(table).items()
        if rows.any()
    }
    event_hash_sums = sum_event_hashes(table)
    table = drop_excluded_rows(table)

    def summarise_column(column_index: int) -> ColumnSummary:
        selected = table.select(list({"order", "r0", f"r{column_index}"}))
        parts = (pa.table(batch) for batch in selected.to_batches() or [selected])
        summaries = (
            ColumnSummary.from_values(
                get_rating_column(part, column_index), get_rating_column(part, 0), part["order"].to_numpy()
            )
            for part in parts
        )
        return reduce(ColumnSummary.__add__, summaries)

    users, items, kinds = map_parallel(_count_ids, (table["user"], table["item"], table["kind"]), len(table))
    columns = list(map_parallel(summarise_column, range(rating_count), len(table)))
    by_kind = Counter(dict(zip(kinds["id"].to_pylist(), kinds["count"].to_pylist(), strict=True)))
    anonymous_events = pc.sum(pc.and_(table["user"].is_null(), table["kind"].is_valid()), min_count=0).as_py()
    item_ids = items["id"].combine_chunks()
    return Summary(
        table.num_rows, users, item_ids, columns, by_kind, left_out, event_hash_sums, anonymous_events
    )


def combine_summaries(summaries: Iterable[Summary]) -> Summary:
    """Return the sum of `summaries`, holding only a few in memory at once."""
    pending: list[Summary] = []
    for summary in summaries:
        pending.append(summary)
        if len(pending) == _MERGE_EVERY:
            pending = [_merge(pending)]
    return _merge(pending)


def _merge(parts: list[Summary]) -> Summary:
    if len(parts) == 1:
        return parts[0]
    users = pa.concat_tables(part.users for part in parts).group_by("id").aggregate([("count", "sum")])
    return Summary(
        sum(part.row_count for part in parts),
        users.rename_columns(["id", "count"]),
        pa.chunked_array([part.items for part in parts]).unique(),
        [
            reduce(ColumnSummary.__add__, summaries)
            for summaries in zip(*(part.columns for part in parts), strict=True)
        ],
        sum((part.kind_counts for part in parts), Counter()),
        combine_excluded_rows(part.left_out for part in parts),
        sum((part.event_hash_sums for part in parts), Counter()),
        sum(part.anonymous_event_count for part in parts),
    )


def combine_excluded_rows(parts: Iterable[ExcludedRows]) -> ExcludedRows:
    """Return the sum of `parts`, with the first example of each reason."""
    total: ExcludedRows = {}
    for part in parts:
        for reason, (count, first) in part.items():
            before, earlier = total.get(reason, (0, first))
            total[reason] = (before + count, min(first, earlier))
    return total


def _compute_moments(x: Array, y: Array) -> Array:
    sum_x, sum_y, cross = x.sum(), y.sum(), x @ y
    return np.array([[len(x), sum_x, sum_y], [sum_x, x @ x, cross], [sum_y, cross, y @ y]])


def _count_ids(ids: pa.ChunkedArray) -> pa.Table:
    if not pa.types.is_dictionary(ids.type):
        return pa.table(ids.drop_null().value_counts().flatten(), names=["id", "count"])
    encoded = ids.combine_chunks()
    counts = np.bincount(encoded.indices.drop_null().to_numpy(), minlength=len(encoded.dictionary))
    return pa.table({"id": encoded.dictionary, "count": counts}).filter(counts > 0)


def _keep_extremes(values: Array, counts: Array) -> tuple[Array, Array]:
    """Add up the counts of equal values, and keep only the lowest and highest."""
    values, inverse = np.unique(values, return_inverse=True)
    counts = np.bincount(inverse, counts, len(values))
    middle = slice(MAX_LEVELS, -MAX_LEVELS)
    return np.delete(values, middle), np.delete(counts, middle)
