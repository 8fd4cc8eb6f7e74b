"""The features that a prior mean is linear in, besides the user and item tables."""

import numpy as np

from engine.core.arrays import Array
from engine.core.communicator import Communicator
from engine.data.interactions import Histories
from engine.ops.interaction_matrix import InteractionMatrix

_MAX_COUNT = 1000  # of the histogram of review counts


def build_history_features(counts: Array, cooccurrence: Array, origin: Array) -> Array:
    """Describe N users or items by their reviews.

    Args:
        counts: (N,) their numbers of reviews.
        cooccurrence: (N, K) their co-occurrence vectors.
        origin: (1 + K,) from `fit_feature_origin`.

    Returns:
        (N, 2 + K): 1, the log count and the centred vector. With no review, all but the first are 0.
    """
    min_count, centre = origin[0], origin[1:]
    centred = _normalise(cooccurrence) - centre * (counts > 0)[:, None]
    return np.column_stack([np.ones(len(counts)), np.log((counts / min_count).clip(min=1)), centred])


def fit_feature_origin(counts: Array, cooccurrence: Array, communicator: Communicator) -> Array:
    """Find where the history features are 0.

    Args:
        counts, cooccurrence: as for `build_history_features`, for this worker's ids.
        communicator: the workers that share the ids.

    Returns:
        (1 + K,): a minimum count, then the mean vector. Raising lower counts to the minimum keeps a
        cold-start id within the training range, and keeps a left-out review from showing in the features.
    """
    histogram = np.bincount(counts.astype(np.int64).clip(max=_MAX_COUNT), minlength=_MAX_COUNT + 1)
    cumulative = communicator.sum(histogram)[1:].cumsum()
    min_count = max(3, 1 + int(cumulative.searchsorted(0.1 * cumulative[-1])))
    total = communicator.sum(_normalise(cooccurrence)[counts > 0].sum(0, np.float64))
    return np.append(min_count, total / cumulative[-1])


def compute_user_cooccurrence(history: Histories, item_cooccurrence: Array) -> Array:
    """Return (U, K) sums of the (I, K) `item_cooccurrence` over each `history`, over its length's root."""
    matrix = InteractionMatrix.from_histories(history)
    return matrix.multiply((history.lengths[matrix.user] ** -0.5).astype(np.float32), item_cooccurrence)


def _normalise(vectors: Array) -> Array:
    return 2 * vectors / np.sqrt((vectors**2).sum(1, keepdims=True) + 0.1)
