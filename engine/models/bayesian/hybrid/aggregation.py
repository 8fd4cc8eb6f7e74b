"""The overall rating as a function of C criteria: a shared curve, plus random effects of the user and item.

Everything is in z-scores. An id's *effects* are an intercept and a slope for each criterion, fitted by ridge
regression on the curve's residuals. Their prior has three variances: of the intercept, of the slopes' sum,
and of each slope's *contrast*, its difference from their mean.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.data.interactions import Histories
from engine.ops.sums import add_outer_products

SLOPES = slice(1, None)  # of the effects, after the intercept
# A user's contrasts have a Student's t prior, so that strong evidence is not shrunk.
_DEGREES_OF_FREEDOM = 6.0
_REWEIGHTING_STEPS = 5
_MIN_CONTRAST_PENALTY = 30.0  # below this, reweighting would only fit noise


class Regression(NamedTuple):
    """N reviews, as a regression of their overall ratings' residuals on their criteria."""

    design: Array  # (N, 1 + C), all 0 for a review that rates no criterion
    residual: Array  # (N,)

    def subtract_effects(self, effects: Array) -> "Regression":
        """Return the regression on what remains after each review's (N, 1 + C) `effects`."""
        return Regression(self.design, self.residual - np.einsum("nd,nd->n", self.design, effects))

    def add_moments(self, moments: Array, groups: Array) -> None:
        """Add each review's products to (G, 1 + C, 2 + C) `moments`, at its index in `groups`."""
        add_outer_products(moments, groups, self.design, np.column_stack([self.design, self.residual]))

    def compute_normal_equations(self, groups: Array, group_count: int) -> tuple[Array, Array]:
        """Return the Gram matrix and the right-hand side of each of `group_count` (N,) `groups`."""
        size = self.design.shape[1]
        moments = np.zeros((group_count, size, size + 1), np.float32)
        self.add_moments(moments, groups)
        return moments[:, :, :-1], moments[:, :, -1]


@dataclass(frozen=True)
class Aggregation(Parameters):
    """The shared curve, its linear approximation, and the items' effects."""

    covariance: Array = stored_array("aggregation.covariance")  # (C, C) of the criteria
    curve: Array = stored_array("aggregation.curve")  # (T,) the weights of `build_curve_features`
    slopes: Array = stored_array("aggregation.weight")  # (C,) of the linear approximation
    slope_variance: Array = stored_array("aggregation.weight_variance")  # (C,)
    noise_variance: Array = stored_array("aggregation.noise")  # (1,)
    user_penalties: Array = stored_array("aggregation.user_penalty")  # (3,) for `build_prior_precision`
    item_effects: Array = stored_array("item.importance")  # (I, 1 + C)

    @classmethod
    def create_neutral(cls, item_count: int, criterion_count: int) -> Self:
        """Return parameters for `item_count` items in which all `criterion_count` criteria have weight 0."""
        return cls(
            covariance=np.eye(criterion_count, dtype=np.float32),
            curve=np.zeros(build_curve_features(np.zeros((1, criterion_count))).shape[1], np.float32),
            slopes=np.zeros(criterion_count, np.float32),
            slope_variance=np.zeros(criterion_count, np.float32),
            noise_variance=np.ones(1, np.float32),
            user_penalties=np.ones(3, np.float32),
            item_effects=np.zeros((item_count, 1 + criterion_count), np.float32),
        )

    def impute_criteria(self, criteria: Array, mean: Array | float = 0) -> Array:
        """Return (N, C) `criteria` with each NaN replaced by its conditional mean in a Gaussian at `mean`."""
        deviation = criteria - mean
        is_rated = np.isfinite(deviation)
        deviation = np.where(is_rated, deviation, 0)
        partial = np.flatnonzero(is_rated.any(1) & ~is_rated.all(1))
        both_rated = is_rated[partial, :, None] & is_rated[partial, None]
        covariances = np.where(both_rated, self.covariance, np.eye(len(self.covariance)))
        deviation[partial] = solve_batch(covariances, deviation[partial]) @ self.covariance
        return deviation + mean

    def build_regression(self, scores: Array) -> Regression:
        """Return the regression on the curve's residuals, for (N, 1 + C) `scores`: overall, then criteria."""
        overall, rated = scores[:, 0], scores[:, 1:]
        criteria = self.impute_criteria(rated)
        design = add_intercept(criteria) * np.isfinite(rated).any(1, keepdims=True)
        residual = overall - build_curve_features(criteria) @ self.curve
        return Regression(design.astype(np.float32, order="C"), residual.astype(np.float32))

    def infer_user_effects(self, history: Histories, scores: Array) -> tuple[Array, Array]:
        """Return users' (U, 1 + C) effects and their precision matrices, from the `scores` of `history`."""
        criterion_count, contrast_penalty = len(self.slopes), self.user_penalties[-1]
        regression = self.build_regression(scores).subtract_effects(self.item_effects[history.item])
        gram, right_side = regression.compute_normal_equations(history.user_index, len(history))
        precision = gram + build_prior_precision(self.user_penalties, criterion_count)
        effects = solve_batch(precision, right_side)
        # Iteratively reweighted least squares, for the users whose contrasts are in the prior's tail.
        contrast_precision = build_prior_precision(np.array([0, 0, contrast_penalty]), criterion_count)
        prior_weights, users = np.ones(len(history)), np.flatnonzero(history.lengths > 1)
        for _ in range(_REWEIGHTING_STEPS):
            distance = (
                (compute_contrasts(effects[users]) ** 2).sum(1) * contrast_penalty / self.noise_variance
            )
            weights = (_DEGREES_OF_FREEDOM + criterion_count) / (_DEGREES_OF_FREEDOM + distance)
            weights = weights.clip(min=_MIN_CONTRAST_PENALTY / contrast_penalty)
            users, weights = users[weights < 1], weights[weights < 1]
            if not len(users):
                break
            precision[users] += (weights - prior_weights[users])[:, None, None] * contrast_precision
            prior_weights[users], effects[users] = weights, solve_batch(precision[users], right_side[users])
        return effects, precision


def build_curve_features(criteria: Array) -> Array:
    """Return (N, T) features of (N, C) `criteria`. The first 1 + C are those of `add_intercept`.

    The sorted criteria let the lowest one count for more, whichever it is.
    """
    criteria, count = np.asfortranarray(criteria), max(criteria.shape[1], 1)
    mean = criteria.sum(1, keepdims=True) / count
    contrast, ordered = criteria - mean, np.sort(criteria, 1) - mean
    std = np.sqrt((contrast**2).sum(1, keepdims=True) / count)
    powers = mean**2, mean**2 * mean  # NumPy's cube is many times slower
    by_criterion = contrast * mean, contrast * mean**2, contrast**2, abs(contrast)
    return np.hstack([add_intercept(criteria), *powers, std, ordered, ordered * mean, *by_criterion])


def add_intercept(criteria: Array) -> Array:
    """Return a column of ones and then the (N, C) `criteria`, in Fortran order."""
    return np.vstack([np.ones(len(criteria), criteria.dtype), np.asfortranarray(criteria).T]).T


def compute_contrasts(effects: Array) -> Array:
    """Return the (N, C) slopes of (N, 1 + C) `effects`, minus each row's mean slope."""
    slopes = effects[:, SLOPES]
    return slopes - slopes.sum(1, keepdims=True) / max(slopes.shape[1], 1)


def build_prior_precision(penalties: Array, criterion_count: int) -> Array:
    """Return the effects' prior precision, over the noise's, for (3,) `penalties` and `criterion_count`."""
    intercept_penalty, sum_penalty, contrast_penalty = penalties
    precision = np.diag([intercept_penalty, *[contrast_penalty] * criterion_count]).astype(np.float64)
    precision[SLOPES, SLOPES] += sum_penalty - contrast_penalty / max(criterion_count, 1)
    return precision


def solve_batch(matrices: Array, right_sides: Array) -> Array:
    """Return the (N, D) solutions for (N, D, D) `matrices` and (N, D) `right_sides`."""
    return np.linalg.solve(matrices, right_sides[:, :, None])[:, :, 0]
