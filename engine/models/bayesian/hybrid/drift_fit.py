"""Fitting the drift weights by regression on a pilot model's errors on held-out reviews.

The pilot model is trained without the latest fifth of the reviews, which give the weights for the future,
and without a random sample of the rest, which gives the weights for the past.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from engine.core.arrays import Array
from engine.data.interactions import Interactions
from engine.models.bayesian.hybrid.drift import FUTURE, INTERCEPT_COLUMN, LOCAL_MEAN_COLUMNS, PAST
from engine.models.bayesian.settings import BayesianStream
from engine.ops.quantiles import sample_quantiles
from engine.training.base import TrainContext

_QUANTILE_COUNT = 201
_OUTLIER_FRACTION = 0.001  # of the reviews, at the end, whose dates may be wrong
_FUTURE_FRACTION, _PAST_HOLDOUT_FRACTION = 0.2, 0.12
_MIN_FUTURE_REVIEWS = 500
_MAX_SAMPLE_SIZE = 200_000  # of times for the quantiles, and of scored reviews
_PENALTY = 4000.0  # L2, on the weights of standardised features, as a pseudo-count
_ITEM_PSEUDO_COUNT = 5.0  # the prior information about an item with no reviews
_MIN_STD = 0.03  # keeps a feature that is rarely non-zero from getting a large weight
_OVERDISPERSION = 2.0  # errors are clustered, so noise explains this many times its nominal amount


class PilotErrors(NamedTuple):
    """A pilot model's results for N held-out reviews."""

    features: Array  # (N, T) the drift features
    slope: Array  # (N,) the derivative of the predicted z-score with respect to the affinity
    error: Array  # (N,) the observed z-score minus the predicted one


def compute_time_quantiles(context: TrainContext) -> Array:
    """Return quantiles of the review times in all workers' `context`; an empty array if none is dated."""
    time = context.rows.time
    sample = sample_quantiles(time[np.isfinite(time)], _MAX_SAMPLE_SIZE, context.communicator)
    return (
        np.quantile(sample, np.linspace(0, 1 - _OUTLIER_FRACTION, _QUANTILE_COUNT)) if len(sample) else sample
    )


def fit_drift_weights(
    quantiles: Array, run_pilot: Callable[[TrainContext, Interactions], PilotErrors], context: TrainContext
) -> Array | None:
    """Fit the weights of the drift features.

    Args:
        quantiles: from `compute_time_quantiles`.
        run_pilot: trains on a context's rows, and scores the held-out rows.
        context: this worker's shard.

    Returns:
        (2, T) weights, or None if too few reviews are dated or no drift is significant.
    """
    rows, communicator = context.rows, context.communicator
    cutoff = quantiles[round((1 - _FUTURE_FRACTION) * (len(quantiles) - 1))] if len(quantiles) else np.inf
    is_future = rows.time > cutoff
    if communicator.sum(is_future.sum()) < _MIN_FUTURE_REVIEWS:
        return None
    rng = context.create_worker_rng(BayesianStream.DRIFT_HOLDOUT)
    is_held_out = is_future | (np.isfinite(rows.time) & (rng.random(len(rows)) < _PAST_HOLDOUT_FRACTION))
    is_scored = is_held_out & (rng.random(len(rows)) < _MAX_SAMPLE_SIZE / communicator.sum(is_held_out.sum()))
    train, test = rows.select_rows(~is_held_out), rows.select_rows(is_scored)
    columns = (*run_pilot(replace(context, rows=train), test), test.item, is_future[is_scored])
    *errors, items, is_future = map(np.concatenate, zip(*communicator.all_gather(columns), strict=True))
    past, future = (PilotErrors(*(column[mask] for column in errors)) for mask in (~is_future, is_future))
    item_counts = communicator.sum(np.bincount(train.item, minlength=context.shape.item_count))

    weights = np.zeros((2, past.features.shape[1]))
    weights[PAST, LOCAL_MEAN_COLUMNS] = _fit_past_weights(past)
    weights[FUTURE] = _fit_future_weights(future, _compute_sample_weights(items[is_future], item_counts))
    return weights if weights.any() else None


def _compute_sample_weights(items: Array, training_counts: Array) -> Array:
    """Return the inverse design effect of each review of `items`, given (I,) counts of earlier reviews.

    An item's reviews share the error in its bias, which is large while it has few. So one new item with
    hundreds of reviews says no more about new items than a few reviews would.
    """
    variance_ratio = 1 / (_ITEM_PSEUDO_COUNT + training_counts[items])
    return 1 / (1 + variance_ratio * (np.bincount(items)[items] - 1))


def _fit_past_weights(errors: PilotErrors) -> Array:
    """Use non-negative ridge regression: each local mean estimates the error, with a weight of 0 to 1."""
    design, size = errors.features[:, LOCAL_MEAN_COLUMNS] * errors.slope[:, None], len(LOCAL_MEAN_COLUMNS)
    weights = nnls(np.vstack([design, 2 * np.eye(size)]), np.append(errors.error, np.zeros(size)))[0]
    return weights * _compute_shrinkage(design @ weights, errors.error, size / 2)


def _fit_future_weights(errors: PilotErrors, sample_weights: Array) -> Array:
    """Use weighted ridge regression on the standardised features."""
    slope, error = errors.slope * sample_weights**0.5, errors.error * sample_weights**0.5
    centre, scale = errors.features.mean(0), errors.features.std(0) + _MIN_STD
    centre[INTERCEPT_COLUMN], scale[INTERCEPT_COLUMN] = 0, 1
    design = (errors.features - centre) / scale * slope[:, None]
    gram = design.T @ design
    inverse = np.linalg.inv(gram + _PENALTY * np.eye(len(gram)))
    weights = inverse @ (error @ design)
    weights *= _compute_shrinkage(design @ weights, error, np.trace(inverse @ gram)) / scale
    weights[INTERCEPT_COLUMN] -= centre @ weights
    return weights


def _compute_shrinkage(fitted: Array, error: Array, degrees_of_freedom: float) -> float:
    """Return a James-Stein factor: the fraction of a fit that is not noise, or 0 if it is not significant."""
    chi_squared = fitted @ error * len(error) / (error @ error + 1e-12)
    is_significant = chi_squared > _OVERDISPERSION * degrees_of_freedom + 4
    return float(1 - degrees_of_freedom / chi_squared) if is_significant else 0.0
