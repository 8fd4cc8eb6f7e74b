"""Empirical Bayes: learning the prior of users or items from their posteriors."""

import torch
from torch import Tensor

from engine.models.bayesian.parameters import Prior
from engine.models.bayesian.posterior import BIAS, TRAITS, GaussianPosterior

_WARMUP_EPOCHS = 5  # traits must grow before their variance can be estimated
_TRAIT_STEP_SIZE = 1.6  # stable below 2
_BIAS_STEP_SIZE = 0.9  # users and items correct the same offset at once, so their steps add up
_INTERCEPT_PENALTY = 0.01


class PriorEstimator:
    """Accumulates one epoch's statistics about a prior. `statistics` is additive across workers."""

    def __init__(self, prior: Prior[Tensor]) -> None:
        self._prior = prior
        feature_count, size = prior.coefficients.shape
        self._lengths = [feature_count**2, feature_count * size, size, 1]
        self.statistics = prior.coefficients.new_zeros(sum(self._lengths))

    def add_posteriors(self, features: Tensor, posterior: GaussianPosterior[Tensor], mask: Tensor) -> None:
        """Add N users or items.

        Args:
            features, posterior: their (N, 2 + K + F) features, and their posteriors.
            mask: (N,) bool, which of them have a review.
        """
        weight = mask[:, None].to(features.dtype)
        residual = (posterior.mean - features @ self._prior.coefficients) * weight
        # An upper bound on the fraction of a change to the prior mean that the id's reviews undo.
        curvature = (1 - posterior.variance / self._prior.variance).sum(1, keepdim=True).clip(0, 1) * weight
        squares = (residual**2 + posterior.variance * weight).sum(0)
        parts = features.T @ (features * curvature), features.T @ residual, squares, mask.sum()
        self.statistics += torch.cat([part.flatten() for part in parts])

    def estimate_prior(self, epoch: int, feature_penalty: float, initial_variance: float) -> Prior[Tensor]:
        """Take a damped Newton step for the coefficients, and an EM step for the variances.

        Args:
            epoch: the index of the finished epoch.
            feature_penalty: the L2 penalty on the coefficients.
            initial_variance: what the variances are shrunk towards.

        Returns:
            The new prior.
        """
        coefficients, variance = self._prior.coefficients, self._prior.variance.clone()
        feature_count, size = coefficients.shape
        gram, gradient, squares, count = self.statistics.split(self._lengths)
        if epoch:
            penalty = coefficients.new_tensor([_INTERCEPT_PENALTY] + [feature_penalty] * (feature_count - 1))
            gradient = gradient.view_as(coefficients) - penalty[:, None] * coefficients
            step = torch.linalg.solve(gram.view(feature_count, feature_count) + penalty.diag(), gradient)
            step_sizes = step.new_full((size,), _TRAIT_STEP_SIZE)
            step_sizes[BIAS] = _BIAS_STEP_SIZE
            coefficients = coefficients + step * step_sizes
        estimate = (squares + 2 * initial_variance) / (count + 2)
        variance[BIAS] = estimate[BIAS]
        if epoch >= _WARMUP_EPOCHS:
            variance[TRAITS] = estimate[TRAITS].mean()
        return Prior(coefficients, variance)
