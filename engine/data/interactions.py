"""Encoded interactions: the arrays that retrievers and rating models learn from.

An interaction is a *review*, which has an overall rating, or an *event*, such as a click, which has none.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core.arrays import (
    Array,
    Arrays,
    argsort_integers,
    compute_offsets,
    compute_segment_ids,
    concatenate_ranges,
    find_run_starts,
)
from engine.core.threads import map_parallel

REVIEW = 0  # the kind of a review. An event's is 1 plus its index in `Schema.kinds`
INTERACTION_COLUMNS = ("item", "values", "time", "kind", "count", "withdrawn")


@dataclass(frozen=True)
class InteractionColumns:
    """The columns of N interactions, without their users.

    Attributes:
        item: (N,) int32, indices into the catalogue.
        values: (N, R) float32, the overall rating and then the criteria; NaN where not rated. R is 0 for
            data with no ratings.
        time: (N,) float64, seconds since 1970 or any number that gives the order; NaN if unknown.
        kind: (N,) uint8, `REVIEW` or an event's kind.
        count: (N,) float32, how many times the event happened; 1 for a review.
        withdrawn: (N,) bool, whether it is a negative event that a positive interaction has followed.
    """

    item: Array
    values: Array
    time: Array
    kind: Array
    count: Array
    withdrawn: Array

    def get_columns(self, rows: Any = slice(None)) -> Arrays:
        """Return the columns by name, at `rows`: a slice, a mask or indices."""
        return {name: getattr(self, name)[rows] for name in INTERACTION_COLUMNS}

    def _reduce_pairs(self, starts: Array) -> Arrays:
        """The first row of each run that begins at `starts`, with the latest time and the summed count."""
        return self.get_columns(starts) | {
            "time": np.fmax.reduceat(self.time, starts),
            "count": np.add.reduceat(self.count, starts),
        }


def count_rows_by_item(rows: InteractionColumns, item_count: int) -> Array:
    """Return (2, `item_count`) int64: the number of reviews and of events in `rows`, by item."""
    is_event = rows.kind != REVIEW
    return np.bincount(rows.item + item_count * is_event, minlength=2 * item_count).reshape(2, item_count)


@dataclass(frozen=True)
class Histories(InteractionColumns):
    """The interactions of U users, each one's sorted by item, kind and time.

    Attributes:
        offsets: (U + 1,) int64. User `u` has the rows from `offsets[u]` to `offsets[u + 1]`.
    """

    offsets: Array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        """(U,) each user's number of rows."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def user_index(self) -> Array:
        """(N,) the index of each row's user."""
        return compute_segment_ids(self.offsets)

    def get_lengths(self, users: Array) -> Array:
        """Return the number of rows of each of the (B,) `users`; 0 for user -1."""
        return (self.offsets[users + 1] - self.offsets[users]) * (users >= 0)

    def slice_users(self, start: int, stop: int) -> "Histories":
        """Return a view of the histories of the users from `start` to `stop`."""
        if start == 0 and stop >= len(self):
            return self
        offsets = self.offsets[start : stop + 1]
        return Histories(**self.get_columns(slice(offsets[0], offsets[-1])), offsets=offsets - offsets[0])

    def select_users(self, users: Array) -> "Histories":
        """Return the histories of the (B,) `users`; an empty one for user -1."""
        if len(users) == 1 and users[0] >= 0:
            return self.slice_users(users[0], users[0] + 1)
        lengths = self.get_lengths(users)
        return Histories(
            **self.get_columns(concatenate_ranges(self.offsets[users], lengths)),
            offsets=compute_offsets(lengths),
        )

    def select_rows(self, selection: Array) -> "Histories":
        """Return the same users with only the rows in the (N,) mask `selection`."""
        return Histories(**self.get_columns(selection), offsets=compute_offsets(selection)[self.offsets])

    def select_reviews(self) -> "Histories":
        """Return the same users without their events."""
        return self.select_rows(self.kind == REVIEW) if self.kind.any() else self

    def group_by_pair(self) -> "Histories":
        """Return one row per user and item: the review if any, the latest time and the summed count."""
        if not self.kind.any():
            return self
        first = find_run_starts(self.user_index, self.item)
        return Histories(
            **self._reduce_pairs(np.flatnonzero(first)), offsets=compute_offsets(first)[self.offsets]
        )

    def to_interactions(self) -> "Interactions":
        """Return the same rows with a user column in place of offsets."""
        return Interactions(**self.get_columns(), user=self.user_index.astype(np.int32), user_count=len(self))


@dataclass(frozen=True)
class Interactions(InteractionColumns):
    """Interactions sorted by user, item, kind and time. A named user has at most one review of an item.

    Attributes:
        user: (N,) int32, from 0 to `n_users - 1`; -1 for an anonymous row. Those come first.
    """

    user: Array
    user_count: int

    def __len__(self) -> int:
        return len(self.user)

    @classmethod
    def concatenate(cls, *parts: "Interactions") -> "Interactions":
        """Return the rows of all `parts` in turn, which `deduplicate` has yet to sort."""
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in (*INTERACTION_COLUMNS, "user")
        }
        return cls(**columns, user_count=max(part.user_count for part in parts))

    def select_rows(self, selection: Any) -> "Interactions":
        """Return the rows at `selection`: a slice, a mask or indices."""
        return Interactions(
            **self.get_columns(selection), user=self.user[selection], user_count=self.user_count
        )

    def select_reviews(self) -> "Interactions":
        """Return the rows that are reviews."""
        return self.select_rows(self.kind == REVIEW) if self.kind.any() else self

    def group_by_pair(self) -> "Interactions":
        """Return one row per user and item, as `Histories` does. Anonymous rows stay separate."""
        if not self.kind.any():
            return self
        starts = np.flatnonzero(find_run_starts(self.user, self.item) | (self.user < 0))
        return Interactions(**self._reduce_pairs(starts), user=self.user[starts], user_count=self.user_count)

    def to_histories(self) -> Histories:
        """Return the histories of all users, without the anonymous rows."""
        named = slice(int(np.searchsorted(self.user, 0)), None)
        offsets = compute_offsets(np.bincount(self.user[named], minlength=self.user_count))
        return Histories(**self.get_columns(named), offsets=offsets)

    def to_visitor_histories(self, include_empty: bool = False) -> tuple[Histories, Array]:
        """Group the rows into V histories, in which each anonymous row is a history of its own.

        Args:
            include_empty: whether users with no row get a history.

        Returns:
            The histories, and (V,) the user of each; -1 for an anonymous one.
        """
        counts = np.bincount(self.user + 1, minlength=self.user_count + 1)
        anonymous, lengths = counts[0], counts[1:]
        named = np.arange(self.user_count) if include_empty else np.flatnonzero(lengths)
        offsets = compute_offsets(np.concatenate([np.ones(anonymous, np.int64), lengths[named]]))
        return Histories(**self.get_columns(), offsets=offsets), np.concatenate(
            [np.full(anonymous, -1), named]
        )

    def deduplicate(self, combine: np.ufunc = np.add) -> tuple["Interactions", Array]:
        """Sort rows that are in input order, and merge each identified user's duplicates.

        Of the reviews of one item the latest is kept: dated over undated, and then the later row.

        Args:
            combine: merges the counts of events with the same item, kind and time.

        Returns:
            The M remaining rows, and (M,) their indices in the input.
        """
        rows, repeated = self._sort_rows()
        kept = np.delete(rows, repeated)
        names = (*INTERACTION_COLUMNS, "user")
        columns = map_parallel(lambda name: getattr(self, name).take(kept, axis=0), names, len(kept))
        deduplicated = Interactions(**dict(zip(names, columns, strict=True)), user_count=self.user_count)
        is_event = self.kind[rows[repeated]] != REVIEW
        survivors = repeated - np.arange(len(repeated))  # the next row that stays, by its index in `kept`
        combine.at(deduplicated.count, survivors[is_event], self.count[rows[repeated[is_event]]])
        return deduplicated, kept

    def _sort_rows(self) -> tuple[Array, Array]:
        """The (N,) sort order, and the indices in it of the rows that the next row duplicates."""
        key = (self.user + np.int64(1)) * (int(self.item.max(initial=0)) + 1) + self.item
        if self.kind.any():
            key = key * (int(self.kind.max()) + 1) + self.kind
        rows = argsort_integers(key)
        key = key[rows]
        repeated = np.flatnonzero(key[1:] == key[:-1])
        repeated = repeated[self.user[rows[repeated]] >= 0]
        in_run = np.zeros(len(rows), bool)
        in_run[repeated] = in_run[repeated + 1] = True
        runs = np.flatnonzero(in_run)

        def get_times(indices: Array) -> Array:
            return np.nan_to_num(self.time[rows[indices]], nan=-np.inf)

        rows[runs] = rows[runs[np.lexsort((get_times(runs), key[runs]))]]
        is_duplicate = (self.kind[rows[repeated]] == REVIEW) | (
            get_times(repeated) == get_times(repeated + 1)
        )
        return rows, repeated[is_duplicate]
