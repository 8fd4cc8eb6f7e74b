"""The likelihood of `hybrid`'s factors: a blend of the ratings, with Gaussian noise that differs by user."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import stored_array
from engine.data.interactions import Histories
from engine.data.statistics import DatasetStatistics
from engine.models.bayesian.parameters import Likelihood
from engine.models.bayesian.posterior import Sites, UserUpdate

if TYPE_CHECKING:
    from torch import Tensor

_NOISE_PSEUDO_COUNT = 50  # shrinks a user's noise variance towards the shared one


def compute_targets(history: Histories, shape: DatasetStatistics, settings: Any) -> Array:
    """Blend the z-scores of the overall rating and the criteria.

    Args:
        history: N reviews.
        shape, settings: of the model.

    Returns:
        (N,) the targets of the factors.
    """
    scores = shape.standardise(history.values)
    overall, differences = scores[:, 0], scores[:, 1:] - scores[:, :1]
    is_rated = np.isfinite(differences)
    mean_difference = np.where(is_rated, differences, 0).sum(1) / np.maximum(is_rated.sum(1), 1)
    return overall + settings.criteria_share * mean_difference


@dataclass(frozen=True)
class GaussianLikelihood[T: (Array, "Tensor")](Likelihood[T]):
    """A site's target is fixed, and its precision is that of its user's noise."""

    # (2,) the shared variance, and the fraction of the degrees of freedom that the items do not use
    noise: T = stored_array("noise")
    initial_variance = 0.1
    fold_in_steps = 2
    item_update_steps = 1

    @classmethod
    def from_levels(cls, levels: Array) -> "GaussianLikelihood[Array]":
        """See `Likelihood.from_levels`."""
        return GaussianLikelihood(levels, np.array([0.7, 1.0]))

    def create_sites(
        self, history: Histories, user_mean: Array, shape: DatasetStatistics, settings: Any
    ) -> Sites[Array]:
        """See `Likelihood.create_sites`."""
        target, (variance, _) = compute_targets(history, shape, settings), self.noise
        return Sites(target, np.full(len(target), 1 / variance, np.float64), user_mean)

    def update_sites(
        self, update: UserUpdate[T], settings: Any, items_include_reviews: bool
    ) -> tuple[Sites[T], T]:
        """See `Likelihood.update_sites`."""
        matrix, target, (variance, free_fraction) = update.matrix, update.sites.target, self.noise
        squared_errors = matrix.sum_by_user((target - update.affinity) ** 2)
        counts = matrix.offsets[1:] - matrix.offsets[:-1]
        residual_counts = (counts - update.degrees_of_freedom).clip(min=0)
        evidence = _NOISE_PSEUDO_COUNT + residual_counts * (free_fraction if items_include_reviews else 1)
        precision = evidence / (_NOISE_PSEUDO_COUNT * variance + squared_errors)
        statistics = matrix.xp.stack([squared_errors.sum(), residual_counts.sum(), 1.0 * counts.sum()])
        return Sites(target, matrix.gather_user_rows(precision), update.users.mean), statistics

    def update_parameters(self, statistics: T, item_degrees_of_freedom: T) -> Self:
        """See `Likelihood.update_parameters`."""
        squared_error, residual_count, count = statistics
        free_fraction = (1 - item_degrees_of_freedom / count).clip(min=0.05)
        noise = self.noise + 0  # a copy, in either array library
        noise[0] = ((squared_error + 1) / (residual_count * free_fraction + 2)).clip(min=0.01)
        noise[1] = free_fraction
        return replace(self, noise=noise)
