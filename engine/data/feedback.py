"""Which interactions show interest in an item, and which reject it.

A user's item is *rejected* while they have a negative event for it that is not *withdrawn*. A later positive
interaction, which is a positive event or a review at or above the middle of the scale, withdraws it.
Retrievers see only *preference rows*: reviews and positive events, less the positive rows of rejected items.
"""

from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Array, Arrays, encode_pairs, find_run_starts
from engine.data.interactions import REVIEW, Histories, InteractionColumns, Interactions
from engine.data.schema import Schema
from engine.data.user_batches import HistoryChange, UserBatch

# By sign, the kind codes of a query's events whose kinds the bundle lacks.
UNKNOWN_KIND_CODES = {1: 253, 0: 254, -1: 255}


@dataclass(frozen=True)
class FeedbackRules:
    """Classifies encoded interactions by sign.

    Attributes:
        kind_weights: (256,) the signed weight of each kind code.
        min_liked_rating: the lowest overall rating of a positive review.
    """

    kind_weights: Array
    min_liked_rating: float

    @classmethod
    def from_schema(cls, schema: Schema) -> "FeedbackRules":
        """Return the rules for rows that are encoded with the kinds of `schema`."""
        kind_weights = np.ones(256)
        kind_weights[: len(schema.kind_weights)] = schema.kind_weights[:256]
        kind_weights[list(UNKNOWN_KIND_CODES.values())] = list(UNKNOWN_KIND_CODES)
        midpoints = [(scale.low + scale.high) / 2 for scale in schema.scales]
        return cls(kind_weights, midpoints[0] if midpoints else np.inf)

    def has_non_positive_events(self, rows: InteractionColumns) -> bool:
        """Return whether any of `rows` is a neutral or negative event."""
        return bool(rows.kind.any() and (self.kind_weights <= 0)[rows.kind].any())

    def mark_withdrawn(self, rows: Interactions, sequence: Array) -> Interactions:
        """Mark the negative events that a positive interaction with the same item follows.

        Two dated rows are ordered by time, and at equal times the negative event stands. If either is
        undated, they are ordered by `sequence`.

        Args:
            rows: N sorted rows.
            sequence: (N,) the input order. Rows that were compared before, such as stored ones, are equal.

        Returns:
            The rows, with `withdrawn` updated.
        """
        is_negative = (self.kind_weights < 0)[rows.kind]
        if not is_negative.any():
            return rows
        is_first = find_run_starts(rows.user, rows.item) | (rows.user < 0)
        starts, pair_index = np.flatnonzero(is_first), is_first.cumsum() - 1
        is_positive, is_dated = self._is_positive(rows), ~np.isnan(rows.time)

        def is_exceeded(values: Array, by_rows: Array) -> Array:
            return np.maximum.reduceat(np.where(by_rows, values, -np.inf), starts)[pair_index] > values

        is_followed = np.where(
            is_dated,
            is_exceeded(rows.time, is_positive & is_dated) | is_exceeded(sequence, is_positive & ~is_dated),
            is_exceeded(sequence, is_positive),
        )
        return replace(rows, withdrawn=rows.withdrawn | (is_negative & is_followed))

    def find_rejections(self, rows: InteractionColumns) -> Array:
        """Return an (N,) mask of the negative events in `rows` that are not withdrawn."""
        return (self.kind_weights < 0)[rows.kind] & ~rows.withdrawn

    def find_preference_rows(self, rows: Histories | Interactions) -> Array:
        """Return an (N,) mask of the preference rows in `rows`."""
        user = rows.user_index if isinstance(rows, Histories) else rows.user
        pairs = encode_pairs(user, rows.item)
        is_rejected = np.isin(pairs, pairs[self.find_rejections(rows) & (user >= 0)])
        return (self.kind_weights > 0)[rows.kind] & ~(is_rejected & self._is_positive(rows))

    def select_preferences[T: (Histories, Interactions)](self, rows: T) -> T:
        """Return the preference rows of `rows`, with the same users."""
        return (
            rows.select_rows(self.find_preference_rows(rows)) if self.has_non_positive_events(rows) else rows
        )

    def select_user_preferences(self, users: UserBatch, stored: Histories) -> UserBatch:
        """Filter a batch of users as a retriever sees it.

        Args:
            users: with every row of their histories.
            stored: the bundle's histories. A user whose preference rows are the stored ones is unchanged.

        Returns:
            The same users, with their preference rows.
        """
        if (history := self.select_preferences(users.history)) is users.history:
            return users
        changed = users.is_changed
        if changed.any():
            changed = users.has_new_reviews | _counts_differ(
                self.select_preferences(stored.select_users(users.row)), history
            )
        return UserBatch(users.row, history, changed, users.has_new_reviews)

    def select_preference_change(self, change: HistoryChange) -> HistoryChange:
        """Return `change` as a retriever sees it, without the users whose preference rows are unchanged."""
        in_before, in_after = map(self.find_preference_rows, (change.before, change.after))
        before, after = change.before.select_rows(in_before), change.after.select_rows(in_after)
        change = HistoryChange(change.row, before, after, change.removed[in_before], change.added[in_after])
        return change.select_users(
            (after.select_rows(change.added).lengths > 0) | _counts_differ(before, after)
        )

    def count_by_item[T: (Histories, Interactions)](self, rows: T, item_count: int) -> Arrays:
        """Return (`item_count`,) `preferences_per_item` and `rejections_per_item` of `rows`."""
        rejections = self.find_rejections(rows)
        weights = -self.kind_weights[rows.kind[rejections]]
        return {
            "preferences_per_item": np.bincount(self.select_preferences(rows).item, minlength=item_count),
            "rejections_per_item": np.bincount(rows.item[rejections], weights, item_count).astype(float),
        }

    def _is_positive(self, rows: InteractionColumns) -> Array:
        is_liked = (rows.values[:, :1] >= self.min_liked_rating).any(1)
        return np.where(rows.kind == REVIEW, is_liked, (self.kind_weights > 0)[rows.kind])


def _counts_differ(before: Histories, after: Histories) -> Array:
    """(U,) whether each user's total count of interactions differs."""
    totals = [np.bincount(history.user_index, history.count, len(history)) for history in (before, after)]
    return totals[0] != totals[1]
