"""The S *signals* of a pair: its affinity, both biases, the user's rating statistics, then the item's.

Rating statistics are shrunken means of M review features, followed by two transforms of the review count.
They are computed from *tallies*, a sum and a count per feature, so that a review can be added or left out.
"""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.data.interactions import Histories
from engine.data.statistics import DatasetStatistics
from engine.models.levels import count_levels, find_nearest_levels

AFFINITY, USER_BIAS, ITEM_BIAS, FIRST_STATISTIC = range(4)  # columns of the signals
_COUNT_STATISTICS = 2
_USER_PSEUDO_COUNT, _ITEM_PSEUDO_COUNT = 3.0, 9.0  # shrink each mean towards the global one


@dataclass(frozen=True)
class CriteriaRegression(Parameters):
    """A linear map from signals to the z-scores of C criteria."""

    weight: Array = stored_array("weight")  # (S, C)
    bias: Array = stored_array("bias")  # (C,)

    def predict_scores(self, signals: Array) -> Array:
        """Return (P, C) z-scores for (P, S) `signals`."""
        return signals @ self.weight + self.bias


@dataclass(frozen=True)
class RatingStatistics(Parameters):
    """The items' tallies, and the global means of the review features on each side."""

    item_tallies: Array = stored_array("item.tallies")  # (I, 2M)
    user_means: Array = stored_array("user_usual")  # (M,)
    item_means: Array = stored_array("item_usual")  # (M,)

    @property
    def item_counts(self) -> Array:
        """(I,) each item's number of reviews."""
        return self.item_tallies[:, len(self.item_means)]

    def summarise_users(self, tallies: Array) -> Array:
        """Return the (N, M + 2) statistics of users with (N, 2M) `tallies`."""
        return _summarise_tallies(tallies, self.user_means, _USER_PSEUDO_COUNT)

    def summarise_items(self, tallies: Array) -> Array:
        """Return the (N, M + 2) statistics of items with (N, 2M) `tallies`."""
        return _summarise_tallies(tallies, self.item_means, _ITEM_PSEUDO_COUNT)


def tally_reviews(history: Histories, residual: Array, shape: DatasetStatistics) -> Array:
    """Compute each review's features: its level (one-hot), each rating's deviation from the review's mean,
    the standard deviation of its ratings, and three transforms of its residual.

    Args:
        history: N reviews.
        residual: (N,) each target minus the bias of the other side.
        shape: of the model.

    Returns:
        (N, 2M): the features, with 0 for a missing one, and then whether each is present.
    """
    scale, scores = shape.scales[0], shape.standardise(history.values).astype(np.float32)
    one_hot = np.arange(count_levels(scale))[:, None] == find_nearest_levels(scale, history.values[:, 0])
    count = np.isfinite(scores).sum(1, keepdims=True, dtype=np.float32)
    deviation = np.where(count > 1, scores - np.nansum(scores, 1, keepdims=True) / count, np.nan)
    std = np.where(count > 1, np.sqrt(np.nansum(deviation**2, 1, keepdims=True) / count), np.nan)
    rows = one_hot, deviation.T, std.T, residual, residual**2, abs(residual)
    features = np.vstack(rows, dtype=np.float32).T
    is_present = np.isfinite(features)
    return np.ascontiguousarray(np.hstack([np.where(is_present, features, 0), is_present], dtype=np.float32))


def stack_signals(affinity: Array, biases: tuple[Array, Array], statistics: tuple[Array, Array]) -> Array:
    """Assemble the signals of P pairs.

    Args:
        affinity: (P,).
        biases, statistics: (P,) and (P, M + 2) arrays, the user's and then the item's.

    Returns:
        (P, S).
    """
    return np.column_stack([affinity, *biases, *statistics])


def get_side_columns(signal_count: int) -> tuple[Array, Array]:
    """Return the user's and the item's columns among `signal_count` signals: a bias, then statistics."""
    user_columns, item_columns = np.arange(FIRST_STATISTIC, signal_count).reshape(2, -1)
    return np.append(USER_BIAS, user_columns), np.append(ITEM_BIAS, item_columns)


def get_count_columns(signal_count: int) -> Array:
    """Return the columns among `signal_count` signals that are transforms of a review count."""
    return np.concatenate([columns[-_COUNT_STATISTICS:] for columns in get_side_columns(signal_count)])


def _summarise_tallies(tallies: Array, means: Array, pseudo_count: float) -> Array:
    sums, counts = tallies[:, : len(means)], tallies[:, len(means) :]
    reviews = 1 + counts[:, :1]
    return np.hstack([(sums - counts * means) / (counts + pseudo_count), np.log(reviews), 1 / reviews])
