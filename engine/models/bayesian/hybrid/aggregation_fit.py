"""Fitting `Aggregation`, including the prior variances of the random effects."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from engine.core.arrays import Array, argsort_integers
from engine.core.threads import map_parallel
from engine.models.bayesian.factor_fit import FactorFit
from engine.models.bayesian.hybrid.aggregation import (
    SLOPES,
    Aggregation,
    Regression,
    add_intercept,
    build_curve_features,
    build_prior_precision,
    solve_batch,
)
from engine.ops.sums import sum_by_group

_LINEAR_PENALTY = 1.0  # enough for collinear criteria
_NONLINEAR_PENALTY = 20.0
_MAX_EFFECT_PENALTY = 300.0  # an id's slopes may always differ a little
_PAIRS_PER_REVIEW = 6


def fit_aggregation(scores: Array, users: Array, items: Array, fit: FactorFit) -> tuple[Aggregation, Array]:
    """Fit the shared parameters to a sample of N reviews, and then the items' effects to all reviews.

    Args:
        scores: (N, 1 + C) z-scores, with at least one criterion in each row. The same on every worker.
        users, items: (N,) non-negative indices.
        fit: this worker's reviews.

    Returns:
        The parameters, and (N, 1 + C) the sum of each review's leave-one-out user and item effects.
    """
    overall, rated = scores[:, 0], scores[:, 1:]
    aggregation = replace(
        Aggregation.create_neutral(0, rated.shape[1]), covariance=_estimate_covariance(rated)
    )
    criteria = aggregation.impute_criteria(rated)
    curve, _ = _fit_ridge(build_curve_features(criteria), overall, scores.shape[1])
    slopes, slope_variance = _fit_slopes(criteria, overall, users)
    aggregation = replace(aggregation, curve=curve, slopes=slopes, slope_variance=slope_variance)

    regression = aggregation.build_regression(scores)
    item_penalties = _estimate_penalties(regression, items)
    item_effects = _leave_one_out(regression, items, item_penalties)
    regression = regression.subtract_effects(item_effects)
    user_penalties = _estimate_penalties(regression, users)
    user_effects = _leave_one_out(regression, users, user_penalties)
    noise_variance = np.array([np.mean(regression.subtract_effects(user_effects).residual ** 2) + 1e-4])
    aggregation = replace(aggregation, user_penalties=user_penalties, noise_variance=noise_variance)
    # Rounding may differ between machines, so all workers take the first one's result.
    aggregation, item_penalties = fit.context.communicator.all_gather((aggregation, item_penalties))[0]
    aggregation = replace(aggregation, item_effects=_fit_item_effects(aggregation, item_penalties, fit))
    return aggregation, item_effects + user_effects


def _fit_item_effects(aggregation: Aggregation, penalties: Array, fit: FactorFit) -> Array:
    shape, size = fit.context.shape, 1 + fit.context.shape.criterion_count
    moments = np.zeros((shape.item_count, size, size + 1), np.float32)
    regressions = map_parallel(
        lambda block: aggregation.build_regression(shape.standardise(block.history.values)), fit.blocks
    )
    for block, regression in zip(fit.blocks, regressions, strict=True):
        regression.add_moments(moments, block.history.item)
    moments = fit.context.communicator.sum(moments, np.float32)
    gram, right_side = moments[:, :, :-1], moments[:, :, -1]
    return solve_batch(gram + build_prior_precision(penalties, shape.criterion_count), right_side)


def _estimate_covariance(criteria: Array) -> Array:
    """Return the (C, C) pairwise-complete covariance, with a lower bound on its eigenvalues."""
    is_rated, filled = np.isfinite(criteria).astype(np.float64), np.nan_to_num(criteria)
    eigenvalues, basis = np.linalg.eigh(filled.T @ filled / (is_rated.T @ is_rated + 1))
    return basis * eigenvalues.clip(min=0.05) @ basis.T


def _fit_ridge(design: Array, target: Array, linear_count: int) -> tuple[Array, Array]:
    """Return the coefficients and the inverse penalised Gram matrix. The linear features come first."""
    penalties = np.where(np.arange(design.shape[1]) < linear_count, _LINEAR_PENALTY, _NONLINEAR_PENALTY)
    inverse = np.linalg.inv(design.T @ design + np.diag(penalties))
    return inverse @ (target @ design), inverse


def _fit_slopes(criteria: Array, overall: Array, users: Array) -> tuple[Array, Array]:
    """Return the (C,) slopes of a linear fit, and their sandwich variance, clustered by user."""
    design = add_intercept(criteria)
    weights, inverse = _fit_ridge(design, overall, design.shape[1])
    residual = overall - design @ weights
    gradients = sum_by_group(users, design * residual[:, None], users.max() + 1)
    gradient_covariance = gradients.T @ gradients + _LINEAR_PENALTY * residual.var() * np.eye(len(weights))
    return weights[SLOPES], (inverse @ gradient_covariance @ inverse).diagonal()[SLOPES]


def _estimate_penalties(regression: Regression, groups: Array) -> Array:
    """Return (3,) the noise variance over each prior variance, by Haseman-Elston regression.

    Two reviews of one id share its effects but not their noise, so the product of their residuals is linear
    in the prior variances. Each estimate is lowered by a standard error, since overshrinking costs less.
    """
    order = argsort_integers(groups)
    groups, residual, criteria = groups[order], regression.residual[order], regression.design[order, SLOPES]
    mean = criteria.mean(1)
    contrast = criteria - mean[:, None]
    moments = np.zeros((4, 4))
    for lag in range(1, _PAIRS_PER_REVIEW + 1):
        first = np.flatnonzero(groups[lag:] == groups[:-lag])
        second = first + lag
        overlap = np.einsum("nd,nd->n", contrast[first], contrast[second])
        rows = np.column_stack(
            [np.ones(len(first)), mean[first] * mean[second], overlap, residual[first] * residual[second]]
        )
        moments += rows.T @ rows
    gram, noise_variance = moments[:3, :3] + np.eye(3), float(np.mean(residual**2)) + 1e-4
    root = np.linalg.cholesky(gram)
    variances = nnls(root.T, np.linalg.solve(root, moments[:3, 3]))[0]
    variances -= np.sqrt(np.linalg.inv(gram).diagonal() * moments[3, 3] / gram[0, 0])
    return noise_variance / variances.clip(noise_variance / _MAX_EFFECT_PENALTY, noise_variance)


def _leave_one_out(regression: Regression, groups: Array, penalties: Array) -> Array:
    """Return (N, 1 + C) the effects of each review's group, fitted without that review."""
    is_repeated = np.bincount(groups) > 1
    mask = is_repeated[groups]
    groups = (np.cumsum(is_repeated) - 1)[groups[mask]]
    design, residual = regression.design[mask], regression.residual[mask]
    gram, right_side = Regression(design, residual).compute_normal_equations(groups, int(is_repeated.sum()))
    inverse = np.linalg.inv(gram + build_prior_precision(penalties, design.shape[1] - 1)).astype(np.float32)
    effects = np.einsum("gde,ge->gd", inverse, right_side)[groups]
    direction = np.einsum("nde,ne->nd", inverse[groups], design)
    error = residual - np.einsum("nd,nd->n", design, effects)
    leverage = np.einsum("nd,nd->n", design, direction)
    result = np.zeros_like(regression.design)
    result[mask] = effects - direction * (error / (1 - leverage))[:, None]
    return result
