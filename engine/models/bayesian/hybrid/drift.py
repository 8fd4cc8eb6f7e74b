"""Drift: how a pair's affinity at some time differs from its average over all times.

A time is read as its *position*, the fraction of the training reviews before it, so nothing depends on the
unit of time or on an outlier. The shift is linear in the drift features: 1, the affinity, the user's features
and the item's. There is one row of weights for times within the training period, and one for later times.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.data.interactions import Histories
from engine.models.bayesian.hybrid.kernels import smooth_histories

PAST, FUTURE = 0, 1  # rows of the weights
INTERCEPT_COLUMN, AFFINITY_COLUMN, _FIRST_USER_COLUMN = range(3)  # of the features
_PERIOD_COUNT = 24  # an item's residuals are tallied in periods with equal numbers of reviews
# Distances in position at which a review has weight 1/4. The shortest is about one session.
_USER_BANDWIDTHS = np.array([1e-5, 2e-3, 0.1, 0.6])
_ITEM_BANDWIDTHS = np.array([0.04, 0.15, 0.5])
_USER_PSEUDO_COUNT, _ITEM_PSEUDO_COUNT = 4.0, 15.0  # shrink local mean residuals towards 0
_STATIC_FEATURE_COUNT = 4
_FIRST_ITEM_COLUMN = _FIRST_USER_COLUMN + 2 * len(_USER_BANDWIDTHS) + _STATIC_FEATURE_COUNT
_FEATURE_COUNT = _FIRST_ITEM_COLUMN + 1 + 2 * len(_ITEM_BANDWIDTHS) + _STATIC_FEATURE_COUNT
LOCAL_MEAN_COLUMNS = np.append(
    _FIRST_USER_COLUMN + np.arange(len(_USER_BANDWIDTHS)),
    _FIRST_ITEM_COLUMN + np.arange(1 + len(_ITEM_BANDWIDTHS)),
)


@dataclass(frozen=True)
class Drift(Parameters):
    """The drift model. Without drift it has no quantiles and no periods, and its weights are 0."""

    time_quantiles: Array = stored_array("drift.times")  # (Q,) of the training reviews
    item_tallies: Array = stored_array("item.periods")  # (I, 2, periods) residual sums, and review counts
    pair_weights: Array = stored_array("drift.affinity")  # (2, 2) of the intercept and the affinity
    user_weights: Array = stored_array("drift.user")  # (2, user features)
    item_weights: Array = stored_array("drift.item")  # (2, item features)

    @classmethod
    def create_neutral(cls, item_count: int) -> Self:
        """Return a model of no drift, for `item_count` items."""
        weights = _split_weights(np.zeros((2, _FEATURE_COUNT)))
        return cls(np.zeros(0), np.zeros((item_count, 2, 0), np.float32), *weights)

    @property
    def weights(self) -> Array:
        """(2, T) of all features."""
        return np.hstack([self.pair_weights, self.user_weights, self.item_weights])

    def replace_weights(self, weights: Array) -> Self:
        """Return this model with (2, T) `weights`."""
        pair, user, item = _split_weights(weights)
        return replace(self, pair_weights=pair, user_weights=user, item_weights=item)

    def compute_positions(self, time: Array) -> Array:
        """Return the position of each `time`: 1 after the training period, and NaN for NaN."""
        return np.interp(time, self.time_quantiles, np.linspace(0, 1, len(self.time_quantiles)))

    def tally_reviews(self, history: Histories, residual: Array) -> Array:
        """Return what `history` adds to `item_tallies`. `residual` is each target minus its user's bias."""
        position, item_count = self.compute_positions(history.time), len(self.item_tallies)
        is_dated = np.isfinite(position)
        cell = history.item[is_dated].astype(np.int64) * _PERIOD_COUNT + _find_periods(position[is_dated])
        sums = (
            np.bincount(cell, weights, item_count * _PERIOD_COUNT) for weights in (residual[is_dated], None)
        )
        return np.stack([table.reshape(item_count, _PERIOD_COUNT) for table in sums], 1, dtype=np.float32)

    def build_user_features(
        self, history: Histories, residual: Array, bias: Array, user_indices: Array, position: Array
    ) -> Array:
        """Describe users at P positions.

        Args:
            history, residual, bias: U users' reviews, their (N,) residuals, and the (U,) biases.
            user_indices, position: (P,).

        Returns:
            (P, user features): local mean residuals, local log counts, and the static features.
        """
        review_position = self.compute_positions(history.time)
        is_dated = np.isfinite(review_position)
        reviews = history.select_rows(is_dated).offsets, review_position[is_dated], residual[is_dated]
        sums, counts = smooth_histories(*reviews, user_indices, position, _USER_BANDWIDTHS)
        static = _build_static_features(bias, history.lengths)[user_indices]
        return np.hstack([sums / (counts + _USER_PSEUDO_COUNT), np.log1p(counts), static])


class ItemDriftFeatures:
    """The items' drift features. An item's residuals in a period are measured from its own mean."""

    def __init__(self, drift: Drift, bias: Array, review_counts: Array) -> None:
        """`bias` and `review_counts` are (I + 1,), so that index -1 selects an unknown item."""
        sums, self._counts = np.pad(drift.item_tallies, ((0, 1), (0, 0), (0, 0))).transpose(1, 0, 2)
        mean = sums.sum(1, keepdims=True) / self._counts.sum(1, keepdims=True).clip(min=1)
        self._sums = sums - self._counts * mean
        self._global_means = self._sums.sum(0) / (self._counts.sum(0) + _ITEM_PSEUDO_COUNT)
        self._static = _build_static_features(bias, review_counts)

    def build_features(self, items: Array, position: Array) -> Array:
        """Return all items' mean residual at each (P,) `position`, then features of `items` as for users."""
        distance = abs(position[:, None] - (np.arange(_PERIOD_COUNT) + 0.5) / _PERIOD_COUNT).astype(
            np.float32
        )
        kernels = [1 / (1 + distance / np.float32(bandwidth)) ** 2 for bandwidth in _ITEM_BANDWIDTHS]
        sums, counts = (
            np.column_stack([np.einsum("pb,pb->p", rows, kernel) for kernel in kernels])
            for rows in (self._sums[items], self._counts[items])
        )
        global_mean, means = self._global_means[_find_periods(position)], sums / (counts + _ITEM_PSEUDO_COUNT)
        return np.column_stack([global_mean, means, np.log1p(counts.clip(min=0)), self._static[items]])


def _split_weights(weights: Array) -> list[Array]:
    return np.hsplit(weights.astype(np.float32), [_FIRST_USER_COLUMN, _FIRST_ITEM_COLUMN])


def _find_periods(position: Array) -> Array:
    return (position * _PERIOD_COUNT).astype(np.int64).clip(max=_PERIOD_COUNT - 1)


def _build_static_features(bias: Array, review_counts: Array) -> Array:
    return np.column_stack([bias, np.log1p(review_counts), 1 / (1 + review_counts), review_counts == 0])
