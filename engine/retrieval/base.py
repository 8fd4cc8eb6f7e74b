"""The base class of retrievers. A retriever sees only the preference rows of `engine.data.feedback`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array, find_top_k, split_range
from engine.core.parameters import Parameters
from engine.data.interactions import Histories, InteractionColumns, Interactions
from engine.data.user_batches import UserBatch
from engine.training.base import Trainable, ValidationMetric
from engine.training.validation import sample_rows_to_rank

_SCORES_PER_BATCH = 1 << 20


@dataclass(frozen=True)
class RetrievalRequest:
    """What to retrieve for each user of a batch, from a catalogue of I items.

    Attributes:
        count: the number of items.
        prior: (I,) float32, added to each item's log-probability in selecting them. -inf excludes an item.
        hide_own: whether the items in a user's history are excluded too.
        mild: whether the prior is the bundle's default one, which excludes few items if any.
    """

    count: int
    log_prior: Array
    exclude_history: bool = True
    has_default_prior: bool = False


class Retriever[P: Parameters](Trainable[P]):
    """Estimates the probability that each item is a user's next interaction.

    A subclass implements `create_trainer`, and either `scores` or, to avoid scoring every item, `retrieve`.
    """

    @classmethod
    def get_phase_metrics(cls, settings: Any) -> tuple[ValidationMetric, ...]:
        """See `Trainable.get_phase_metrics`."""
        return ("rank",)

    def score_all_items(self, users: UserBatch) -> Array:
        """Return (U, I) the positive probability of every item for each of the U `users`."""
        raise NotImplementedError

    def retrieve(self, users: UserBatch, request: RetrievalRequest) -> tuple[Array, Array]:
        """Find each user's items with the highest log-probability plus prior.

        A probability must depend neither on the request nor on the other users of the batch.

        Args:
            users: a batch of U.
            request: the number of items, the prior and the exclusions.

        Returns:
            The (U, count) item indices, unordered and padded with -1, and their probabilities.
        """
        shape = len(users), request.count
        items, probabilities = np.full(shape, -1), np.zeros(shape)
        for rows in (
            split_range(len(users), 1 + _SCORES_PER_BATCH // len(request.log_prior)) if request.count else ()
        ):
            batch = users.slice_users(rows.start, rows.stop)
            scores = self.score_all_items(batch)
            keys = np.log(scores.clip(min=1e-300)) + request.log_prior
            if request.exclude_history:
                keys[batch.history.user_index, batch.history.item] = -np.inf
            for index, user_keys in enumerate(keys):
                best = find_top_k(user_keys, request.count)
                items[rows.start + index, : len(best)] = np.where(user_keys[best] > -np.inf, best, -1)
                probabilities[rows.start + index, : len(best)] = scores[index, best]
        return items, probabilities

    def compute_validation_errors(self, histories: Histories, validation_rows: Interactions) -> Array:
        """See `Trainable.compute_validation_errors`. An item ranks behind all that tie with it."""
        item_count = self.shape.item_count
        rows = sample_rows_to_rank(validation_rows, item_count)
        all_items, ranks = RetrievalRequest(item_count, np.zeros(item_count, np.float32)), []
        for chunk in split_range(len(rows), 1 + _SCORES_PER_BATCH // 2 // item_count):
            items, probabilities = self.retrieve(
                UserBatch.from_stored(rows.user[chunk], histories), all_items
            )
            target = np.where(items == rows.item[chunk, None], probabilities, 0).max(1, keepdims=True)
            ranks.append(((probabilities >= target) & (items >= 0)).sum(1))
        return np.log1p(np.concatenate(ranks))

    def apply_item_table(self, table: pa.Table) -> P:
        """Return the parameters for a new item `table`. Override it if training reads `item_table`."""
        return self.parameters

    def score_substitutes(self, item: int, count: int, allowed: Array) -> Array | None:
        """Score items as substitutes for one item.

        Args:
            item: its index.
            count: how many of the best allowed items need a positive score.
            allowed: (I,) bool.

        Returns:
            (I,) scores in [0, 1], or None if the retriever has no such notion.
        """
        return None

    def compute_attributions(self, history: Histories, items: Array) -> Array:
        """Estimate cheaply which history items raise which recommendations. Explanations verify the best.

        Args:
            history: of one user, with one row for each of N items.
            items: (L,) the recommended items.

        Returns:
            (N, L), higher for a larger contribution.
        """
        return np.repeat(self.shape.standardise_overall(history.values)[:, None], len(items), 1)


def compute_pair_weights(pairs: InteractionColumns) -> Array:
    """Return (N,) the weight of each of the user-item `pairs`: 1 plus the logarithm of its count."""
    return 1 + np.log(pairs.count.clip(min=1))
