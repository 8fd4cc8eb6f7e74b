"""Histories as the ranker reads them: each item's weight under every weighting, and the context features."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array, compute_offsets, concatenate_ranges, find_run_starts
from engine.data.interactions import Histories
from engine.retrieval.base import compute_pair_weights
from engine.retrieval.ranker.features import CONTEXT_FEATURES, WEIGHTINGS, ContextFeature, Weighting
from engine.retrieval.ranker.parameters import HistoryEncoding

BLEND_BASIS_SIZE = 4
_UNIFORM_WEIGHTINGS = (Weighting.ALL, Weighting.CLOSEST, Weighting.EQUAL)
_DECAY_CONSTANTS = {Weighting.RECENT: 1.5, Weighting.SESSION: 6.0}  # in items
_MIN_DECAYED_WEIGHT = 0.02


@dataclass(frozen=True)
class WeightedHistories:
    """U histories, none of which repeats an item.

    Attributes:
        offsets: (U + 1,) the index of each history's first item.
        items: (N,).
        weights: (N, weightings) float32, in the order of `Weighting`.
        context: (U, context features) float32, in the order of `ContextFeature`.
    """

    offsets: Array
    items: Array
    weights: Array
    context: Array

    @classmethod
    def from_item(cls, item: int) -> "WeightedHistories":
        """Return one history that holds one recent, unrated interaction with `item`."""
        weights = dict.fromkeys((*_UNIFORM_WEIGHTINGS, Weighting.LAST, *_DECAY_CONSTANTS), 1.0)
        context = _stack_columns({}, CONTEXT_FEATURES, 1)
        return cls(np.array([0, 1]), np.array([item]), _stack_columns(weights, WEIGHTINGS, 1), context)

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def select(self, indices: Array) -> "WeightedHistories":
        """Return the histories at these `indices`."""
        lengths = self.lengths[indices]
        rows = concatenate_ranges(self.offsets[indices], lengths)
        return WeightedHistories(
            compute_offsets(lengths), self.items[rows], self.weights[rows], self.context[indices]
        )

    def get_weights(self, weighting: Weighting) -> Array:
        """Return the (N,) weights under one `weighting`."""
        return self.weights[:, WEIGHTINGS.index(weighting)]


def weight_histories(history: Histories, encoding: HistoryEncoding) -> WeightedHistories:
    """Return `history` with weights. A weighting that the `encoding` does not support is 0 everywhere."""
    pairs = history.group_by_pair()
    users, lengths = pairs.user_index, np.maximum(pairs.lengths, 1)
    weights: dict[Weighting, Array | float] = dict.fromkeys(_UNIFORM_WEIGHTINGS, 1.0)
    context = {ContextFeature.LENGTH: np.log(lengths)}
    if encoding.is_ordered:
        later_counts = count_later_items(pairs)
        weights[Weighting.LAST] = is_last = later_counts == 0
        for weighting, decay_constant in _DECAY_CONSTANTS.items():
            decayed = np.exp(-later_counts / decay_constant)
            weights[weighting] = decayed * (decayed >= _MIN_DECAYED_WEIGHT)
        context[ContextFeature.LAST_BASKET] = np.log(np.maximum(np.bincount(users, is_last, len(pairs)), 1))
    if encoding.kind_log_weights is not None:
        weights[Weighting.INTENT] = (
            compute_intent(history, encoding.kind_log_weights) + compute_pair_weights(pairs) - 1
        )
    if encoding.rating_thresholds is not None:
        min_liked_rating, min_loved_rating = encoding.rating_thresholds
        overall_ratings = pairs.values[:, 0]
        weights[Weighting.LOVED] = overall_ratings >= min_loved_rating
        weights[Weighting.DISLIKED] = is_disliked = overall_ratings < min_liked_rating
        context[ContextFeature.DISLIKED_SHARE] = np.bincount(users, is_disliked, len(pairs)) / lengths
    return WeightedHistories(
        pairs.offsets,
        pairs.item,
        _stack_columns(weights, WEIGHTINGS, len(users)),
        _stack_columns(context, CONTEXT_FEATURES, len(pairs)),
    )


def compute_blend_basis(lengths: Array, context: Array) -> Array:
    """Compute the terms in which each feature's linear weight varies with the history.

    Args:
        lengths: (U,) of the histories.
        context: (U, context features).

    Returns:
        (U, 4): a constant, whether there is a history, a third of its log length, and its disliked fraction.
    """
    log_lengths = context[:, CONTEXT_FEATURES.index(ContextFeature.LENGTH)]
    disliked_fractions = context[:, CONTEXT_FEATURES.index(ContextFeature.DISLIKED_SHARE)]
    return np.array([lengths >= 0, lengths > 0, log_lengths / 3, disliked_fractions], np.float32).T


def count_later_items(history: Histories) -> Array:
    """Return (N,) how many rows of the same `history` are strictly later. An undated row is the earliest."""
    time, users = np.fmax(history.time, -np.inf), history.user_index
    order = np.lexsort((-time, users))
    starts = np.flatnonzero(find_run_starts(users, time[order]))
    later_counts = np.empty(len(order), np.int64)
    later_counts[order] = starts.repeat(np.diff(starts, append=len(order))) - history.offsets[users]
    return later_counts


def compute_intent(history: Histories, kind_log_weights: Array) -> Array:
    """Return the largest of the `kind_log_weights` for each user-item pair of `history`; 0 for a new kind."""
    starts = np.flatnonzero(find_run_starts(history.user_index, history.item))
    kinds = np.minimum(history.kind, len(kind_log_weights), dtype=np.int64)
    return np.maximum.reduceat(np.append(kind_log_weights, 0)[kinds], starts)


def _stack_columns[K](columns: Mapping[K, Array | float], names: tuple[K, ...], row_count: int) -> Array:
    """Return a (rows, names) float32 matrix, with zeros for a name that has no column."""
    matrix = np.zeros((row_count, len(names)), np.float32)
    for name, column in columns.items():
        matrix[:, names.index(name)] = column
    return matrix
