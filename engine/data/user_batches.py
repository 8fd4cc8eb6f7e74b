"""The histories of a batch of users, in queries and in updates."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array
from engine.data.interactions import REVIEW, Histories


@dataclass(frozen=True)
class UserBatch:
    """The U users of a batch of queries.

    Attributes:
        row: (U,) each user's index into per-user parameters; -1 for an unknown user.
        history: U histories, including the ratings and events of the queries.
        changed: (U,) bool, whether the history differs from the one that those parameters reflect.
        rerated: (U,) bool, whether its reviews do.
    """

    row: Array
    history: Histories
    is_changed: Array
    has_new_reviews: Array

    @classmethod
    def from_stored(cls, row: Array, histories: Histories) -> "UserBatch":
        """Return the users with the (U,) indices `row`, with their stored `histories`."""
        unchanged = np.zeros(len(row), bool)
        return cls(row, histories.select_users(row), unchanged, unchanged)

    @classmethod
    def from_new_histories(cls, row: Array, history: Histories) -> "UserBatch":
        """Return the users with the (U,) indices `row`, to be folded in from the U new `history` entries."""
        changed = np.ones(len(row), bool)
        return cls(row, history, changed, changed)

    def __len__(self) -> int:
        return len(self.row)

    def slice_users(self, start: int, stop: int) -> "UserBatch":
        """Return the users from `start` to `stop`."""
        users = slice(start, stop)
        history = self.history.slice_users(start, stop)
        return UserBatch(self.row[users], history, self.is_changed[users], self.has_new_reviews[users])

    def select_reviews(self) -> "UserBatch":
        """Return the batch as a rating model sees it, without events."""
        return UserBatch(self.row, self.history.select_reviews(), self.has_new_reviews, self.has_new_reviews)


@dataclass(frozen=True)
class HistoryChange:
    """What an update does to U users. Each new anonymous row is a user of its own.

    Attributes:
        row: (U,) each user's index into per-user parameters; -1 for an anonymous one.
        before, after: their U whole histories.
        removed: a mask over the rows of `before`: the reviews that a correction replaces.
        added: a mask over the rows of `after`: the new reviews and the corrections.
    """

    row: Array
    before: Histories
    after: Histories
    removed: Array
    added: Array

    def select_users(self, users: Array) -> "HistoryChange":
        """Return the change to the users in the (U,) mask `users`."""
        indices = np.flatnonzero(users)
        removed, added = self.removed[users[self.before.user_index]], self.added[users[self.after.user_index]]
        return HistoryChange(
            self.row[indices],
            self.before.select_users(indices),
            self.after.select_users(indices),
            removed,
            added,
        )

    def slice_users(self, start: int, stop: int) -> "HistoryChange":
        """Return the change to the users from `start` to `stop`."""
        before, after = self.before, self.after
        return HistoryChange(
            self.row[start:stop],
            before.slice_users(start, stop),
            after.slice_users(start, stop),
            self.removed[before.offsets[start] : before.offsets[stop]],
            self.added[after.offsets[start] : after.offsets[stop]],
        )

    def select_reviews(self) -> "HistoryChange":
        """Return the change as a rating model sees it: the reviews of the users who have a new one."""
        removed, added = self.removed[self.before.kind == REVIEW], self.added[self.after.kind == REVIEW]
        change = HistoryChange(
            self.row, self.before.select_reviews(), self.after.select_reviews(), removed, added
        )
        return change.select_users(change.after.select_rows(added).lengths > 0)
