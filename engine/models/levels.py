"""The overall rating as L ordered levels, and statistics of distributions over them."""

from functools import cache, lru_cache

import numpy as np
from scipy.special import expit

from engine.core.arrays import Array
from engine.data.scale import Scale
from engine.data.statistics import DatasetStatistics
from engine.training.base import TrainContext

_MAX_LEVEL_COUNT = 21  # a finer scale is quantised to this many equally spaced levels


def count_levels(scale: Scale) -> int:
    """Return L for `scale`."""
    if not scale.step:
        return _MAX_LEVEL_COUNT
    return min(round((scale.high - scale.low) / scale.step) + 1, _MAX_LEVEL_COUNT)


def compute_level_centres(scale: Scale) -> Array:
    """Return (L,) the rating at the centre of each level of `scale`."""
    return np.linspace(scale.low, scale.high, count_levels(scale))


def find_nearest_levels(scale: Scale, ratings: Array) -> Array:
    """Return the index of the level of `scale` that is nearest to each of `ratings`."""
    fractions = (scale.clip(ratings) - scale.low) / ((scale.high - scale.low) or 1)
    return np.rint(fractions * (count_levels(scale) - 1)).astype(np.int64)


def compute_level_statistics(context: TrainContext) -> Array:
    """Return (2, L) each level's mean rating and smoothed frequency, over all workers of `context`."""
    scale, ratings = context.shape.scales[0], context.rows.values[:, 0]
    levels = find_nearest_levels(scale, ratings)
    sums, counts = context.communicator.sum(
        [
            np.bincount(levels, ratings, count_levels(scale)),
            np.bincount(levels, minlength=count_levels(scale)),
        ]
    )
    means = np.where(counts > 0, sums / counts.clip(min=1), compute_level_centres(scale))
    return np.stack([means, (counts + 0.5) / (counts + 0.5).sum()]).astype(np.float32)


def summarise_distributions(
    scale: Scale, level_ratings: Array, probabilities: Array
) -> tuple[Array, Array, Array]:
    """Summarise P distributions over the levels.

    Args:
        scale: the overall rating's scale.
        level_ratings: (L,) each level's mean rating.
        probabilities: (P, L).

    Returns:
        The (P,) means, the medians as valid ratings of the scale, and the standard deviations.
    """
    moment_matrix, snapped_ratings = _build_moment_matrix(scale, tuple(level_ratings.tolist()))
    moments = moment_matrix @ probabilities.T
    means, mean_squares, cumulative_probabilities = moments[0], moments[1], moments[2:]
    medians = snapped_ratings[(cumulative_probabilities < 0.5).sum(0)]
    return scale.clip(means), medians, np.sqrt(np.maximum(mean_squares - means**2, 0))


@lru_cache(16)
def _build_moment_matrix(scale: Scale, level_ratings: tuple[float, ...]) -> tuple[Array, Array]:
    """Return the (L + 1, L) map of a distribution to its two moments and CDF, and the snapped ratings."""
    ratings = scale.clip(np.array(level_ratings))
    return np.vstack([ratings, ratings**2, np.tri(len(ratings) - 1, len(ratings))]), scale.snap(ratings)


def compute_like_thresholds(scale: Scale) -> tuple[float, float]:
    """Return the minimum ratings on `scale` of a like and of a top rating: 3 and 4.5 on 1 to 5 stars."""
    return scale.low + 0.5 * (scale.high - scale.low), scale.low + 0.875 * (scale.high - scale.low)


def is_disliked(scale: Scale, ratings: Array) -> Array:
    """Return whether each of `ratings` is below the middle of `scale`. NaN, for no rating, is not."""
    return ratings < compute_like_thresholds(scale)[0] - 1e-6 * (scale.high - scale.low)


def compute_satisfaction(
    shape: DatasetStatistics, expected_ratings: Array, probabilities: Array | None
) -> Array:
    """Compute the mean of the probabilities of a like and of a top rating.

    Args:
        shape: has the overall rating's scale and standard deviation.
        expected_ratings: (P,).
        probabilities: (P, L), or None to assume a logistic distribution around `expected_ratings` whose
            standard deviation is about that of all ratings.

    Returns:
        (P,) values above 0.
    """
    scale = shape.scales[0]
    if probabilities is None:
        thresholds = np.array(compute_like_thresholds(scale)) - (scale.step or 0) / 2
        return expit(2 * (expected_ratings[:, None] - thresholds) / shape.rating_stds[0]) @ np.full(2, 0.5)
    return probabilities @ _compute_level_satisfaction(scale)


@cache
def _compute_level_satisfaction(scale: Scale) -> Array:
    return (
        (compute_level_centres(scale)[:, None] >= np.array(compute_like_thresholds(scale)) - 1e-9)
        .mean(1)
        .clip(min=1e-3)
    )
