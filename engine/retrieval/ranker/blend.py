"""The linear blend: a multinomial logistic regression on the features, and feature selection under it."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from engine.core.arrays import Array, split_range
from engine.core.communicator import Communicator
from engine.retrieval.ranker.examples import Examples
from engine.retrieval.ranker.features import FeatureGroup, FeatureSet
from engine.retrieval.ranker.history import compute_blend_basis

_L2_PENALTY = 3.0
_MAX_NEWTON_STEPS = 12
_BATCH_SIZE = 512


class BlendFit(NamedTuple):
    coefficients: Array  # (4, F)
    hessian: Array  # (4 F, 4 F), of the penalised loss


def compute_linear_logits(examples: Examples, coefficients: Array) -> Array:
    """Return the (E, M) logits of the `examples`, offsets included, under the (4, F) `coefficients`."""
    weights = compute_blend_basis(examples.history_lengths, examples.context) @ coefficients
    return (examples.features @ weights.astype(np.float32)[:, :, None])[:, :, 0] + examples.logit_offsets


def fit_blend(examples: Examples, prior: Array, initial: Array, communicator: Communicator) -> BlendFit:
    """Minimise the penalised cross-entropy by Newton's method with a backtracking line search.

    Args:
        examples: this worker's.
        prior: (4, F) the centre of the L2 penalty.
        initial: (4, F) the starting coefficients.
        communicator: sums over the workers' examples.

    Returns:
        The fit, the same on every worker.
    """

    def compute_loss(coefficients: Array) -> float:
        log_probabilities = log_softmax(compute_linear_logits(examples, coefficients), 1)
        local_loss = -examples.weights.astype(np.float64) @ (log_probabilities * examples.labels).sum(1)
        return float(communicator.sum(local_loss) + _L2_PENALTY / 2 * ((coefficients - prior) ** 2).sum())

    coefficients, loss = initial, compute_loss(initial)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = map(communicator.sum, _compute_derivatives(examples, coefficients))
        gradient += _L2_PENALTY * (coefficients - prior).ravel()
        hessian += _L2_PENALTY * np.eye(coefficients.size)
        direction = np.linalg.solve(hessian, gradient)
        if gradient @ direction < 1:  # the squared Newton decrement
            break
        for step_size in 0.5 ** np.arange(8):
            trial = coefficients - step_size * direction.reshape(coefficients.shape)
            if (trial_loss := compute_loss(trial)) < loss:
                coefficients, loss = trial, trial_loss
                break
    return BlendFit(coefficients, hessian)


def _compute_derivatives(examples: Examples, coefficients: Array) -> tuple[Array, Array]:
    """Return the (4 F,) gradient and the (4 F, 4 F) Hessian of the weighted cross-entropy."""
    basis_size, feature_count = coefficients.shape
    gradient, hessian = np.zeros(coefficients.shape), np.zeros((basis_size**2, feature_count**2))
    for rows in split_range(len(examples), _BATCH_SIZE) if len(examples) else ():
        batch = examples.select(rows)
        probabilities = softmax(compute_linear_logits(batch, coefficients), 1)
        basis = compute_blend_basis(batch.history_lengths, batch.context)
        centred = batch.features - probabilities[:, None] @ batch.features
        gradient -= (basis * batch.weights[:, None]).T @ (batch.labels[:, None] @ centred)[:, 0]
        centred *= np.sqrt(probabilities * (probabilities > 1e-12))[:, :, None]  # avoids slow denormals
        covariances = centred.transpose(0, 2, 1) @ centred
        basis_products = basis[:, :, None] * basis[:, None] * batch.weights[:, None, None]
        hessian += basis_products.reshape(len(batch), -1).T @ covariances.reshape(len(batch), -1)
    hessian = hessian.reshape(basis_size, basis_size, feature_count, feature_count).transpose(0, 2, 1, 3)
    return gradient.ravel(), hessian.reshape(coefficients.size, coefficients.size)


def select_feature_groups(
    fit: BlendFit, features: FeatureSet, min_gain: float, required: set[FeatureGroup]
) -> tuple[FeatureGroup, ...]:
    """Select feature groups by backward elimination.

    The loss increase from dropping a group and refitting the rest is estimated by half its Wald statistic.

    Args:
        fit: of all `features`.
        features: to select from.
        min_gain: a group is dropped if that increases the total loss by less.
        required: groups that are never dropped.

    Returns:
        The remaining groups, in order.
    """
    coefficients, covariance = fit.coefficients.ravel(), np.linalg.inv(fit.hessian)
    flat_indices = np.arange(coefficients.size).reshape(fit.coefficients.shape)
    remaining = {
        group: flat_indices[:, features.get_indices(group.feature_names)].ravel() for group in features.groups
    }

    def estimate_gain(indices: Array) -> float:
        return (
            coefficients[indices]
            @ np.linalg.solve(covariance[np.ix_(indices, indices)], coefficients[indices])
            / 2
        )

    while gains := {group: estimate_gain(remaining[group]) for group in remaining if group not in required}:
        weakest = min(gains, key=gains.__getitem__)
        if gains[weakest] >= min_gain:
            break
        # Condition the Gaussian approximation on this group's coefficients being 0.
        indices = remaining.pop(weakest)
        regression = np.linalg.solve(covariance[np.ix_(indices, indices)], covariance[indices]).T
        coefficients = coefficients - regression @ coefficients[indices]
        covariance = covariance - regression @ covariance[indices]
    return tuple(remaining)
