"""Gaussian posteriors of users and items, and their update from reviews, for NumPy and torch.

Each user and item has a vector of D values: its traits (latent factors), then its bias. The *affinity* of a
pair is the dot product of their traits plus both biases. Each review is a *site*: a Gaussian observation of
that affinity.

The update is approximate message passing. Unlike mean-field updates it does not prune weak traits, and its
covariances are wide enough for closed-form leave-one-out predictions to be calibrated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.ops.interaction_matrix import InteractionMatrix
from engine.ops.small_systems import solve_batched

if TYPE_CHECKING:
    from torch import Tensor

TRAITS, BIAS = slice(-1), -1  # indices into a user or item vector
# Scales the Onsager correction, which cancels a review's feedback through the other side. Theory for dense
# data gives 1. With few reviews per id, a larger value keeps long runs from overfitting.
_ONSAGER_SCALE = 1.1


@dataclass(frozen=True)
class GaussianPosterior[T: (Array, "Tensor")](Parameters):
    """The posteriors of N users or items. `+ 0` makes a contiguous copy in either array library."""

    mean: T = stored_array("mean")  # (N, D)
    covariance: T = stored_array("covariance")  # (N, D, D)

    @property
    def variance(self) -> T:
        """(N, D) the diagonals of the covariances."""
        return self.covariance.diagonal(0, 1, 2)

    @property
    def flat_covariance(self) -> T:
        """(N, D x D)."""
        return _flatten_matrices(self.covariance)

    @cached_property
    def bias(self) -> T:
        """(N,) the means of the biases."""
        return self.mean[:, BIAS] + 0

    @cached_property
    def bias_covariance(self) -> T:
        """(N, D) the covariance of each value with the bias."""
        return self.covariance[:, BIAS] + 0

    @cached_property
    def design(self) -> T:
        """(N, D) the coefficients of the other side's vector in the affinity: the traits, then 1."""
        design = self.mean + 0
        design[:, BIAS] = 1
        return design

    @cached_property
    def design_outer(self) -> T:
        """(N, D x D) the outer product of each row of `design` with itself."""
        return _flatten_matrices(self.design[:, :, None] * self.design[:, None])


@dataclass(frozen=True)
class Sites[T: (Array, "Tensor")](Parameters):
    """The state that is carried between updates, for the N reviews of U users."""

    target: T = stored_array("target")  # (N,) the observed affinity
    precision: T = stored_array("weight")  # (N,) of that observation
    user_mean: T = stored_array("user.mean")  # (U, D) from the previous update


@dataclass
class SufficientStatistics[T: (Array, "Tensor")]:
    """Sums over the reviews of each of N users or items. They are additive across blocks and workers."""

    precision: T  # (N, D x D)
    information: T  # (N, D) the precision-weighted mean
    onsager: T  # (N, D x D)

    def compute_posterior(self, xp: ModuleType, prior_mean: T, prior_variance: T) -> GaussianPosterior[T]:
        """Combine the statistics with a prior. This overwrites `information` and `onsager`.

        Args:
            xp: the array library.
            prior_mean, prior_variance: (N, D) and (D,).

        Returns:
            The N posteriors.
        """
        count, size = self.information.shape
        identity = xp.eye(size, dtype=self.information.dtype, device=self.information.device)[None]
        prior_precision = 1 / prior_variance
        precision = self.precision.reshape(count, size, size) + identity * prior_precision
        corrected = self.onsager.reshape(count, size, size)
        self.information[:, TRAITS] -= corrected[:, TRAITS, BIAS]
        corrected[:, BIAS], corrected[:, :, BIAS] = 0, 0
        corrected += precision
        information = (self.information + prior_mean * prior_precision)[:, :, None]
        return GaussianPosterior(
            solve_batched(xp, corrected, information)[:, :, 0], solve_batched(xp, precision, identity)
        )

    def compute_degrees_of_freedom(self, posterior: GaussianPosterior[T]) -> T:
        """Return (N, D x D) terms that sum to the effective number of parameters of each `posterior`."""
        return posterior.flat_covariance * self.precision


def list_statistic_terms[T: (Array, "Tensor")](
    other_side: GaussianPosterior[T], gather: Callable[[T], T], sites: Sites[T], affinity: T
) -> list[tuple[T, T]]:
    """Express one side's `SufficientStatistics` as weighted sums of rows of the other side.

    Args:
        other_side: the items for the users' statistics, or the reverse.
        gather: selects each review's value from an array with one value per id of `other_side`.
        sites: of the N reviews.
        affinity: (N,) their current predictions.

    Returns:
        For each statistic, the (N,) weights and the table of rows.
    """
    return [
        (sites.precision, other_side.design_outer),
        (sites.precision * (sites.target - gather(other_side.bias)), other_side.design),
        (_ONSAGER_SCALE * (sites.precision * (sites.target - affinity)) ** 2, other_side.flat_covariance),
    ]


class LeaveOneOut[T: (Array, "Tensor")](NamedTuple):
    """(N,) predictions for N reviews, each from the posteriors without that review."""

    affinity: T
    variance: T  # of the affinity
    user_bias: T
    item_bias: T


@dataclass
class UserUpdate[T: (Array, "Tensor")]:
    """The posteriors of U users after one update from their N reviews, with the items held fixed."""

    matrix: InteractionMatrix[T]
    users: GaussianPosterior[T]
    items: GaussianPosterior[T]
    sites: Sites[T]
    degrees_of_freedom: T  # (U,) each user's effective number of parameters

    @cached_property
    def affinity(self) -> T:
        """(N,) the prediction for each review."""
        return _compute_affinity(self.matrix, self.users.mean, self.items)

    @cached_property
    def item_variance(self) -> T:
        """(N,) the part of each affinity's variance that is due to the item."""
        return self.matrix.compute_dot_products(self.users.design_outer, self.items.flat_covariance)

    def leave_one_out(self, items_include_reviews: bool = True) -> LeaveOneOut[T]:
        """Return leave-one-out predictions. Without `items_include_reviews`, only users are downdated."""
        matrix, users, items, precision = self.matrix, self.users, self.items, self.sites.precision
        user_variance = matrix.compute_dot_products(users.flat_covariance, items.design_outer)
        user_gain = 1 / (1 - precision * user_variance).clip(min=0.05)
        item_gain = 1 / (1 - precision * self.item_variance * items_include_reviews).clip(min=0.05)
        user_variance, item_variance = user_variance * user_gain, self.item_variance * item_gain
        gradient = precision * (self.sites.target - self.affinity)
        user_shift = gradient * user_gain * matrix.compute_dot_products(users.bias_covariance, items.design)
        item_shift = gradient * item_gain * matrix.compute_dot_products(users.design, items.bias_covariance)
        return LeaveOneOut(
            affinity=self.affinity - gradient * (user_variance + item_variance * items_include_reviews),
            variance=user_variance + item_variance,
            user_bias=matrix.gather_user_rows(users.bias) - user_shift,
            item_bias=matrix.gather_item_rows(items.bias) - item_shift,
        )


def update_users[T: (Array, "Tensor")](
    matrix: InteractionMatrix[T], items: GaussianPosterior[T], sites: Sites[T], mean: T, variance: T
) -> UserUpdate[T]:
    """Update U users once, starting from `sites.user_mean`.

    Args:
        matrix, sites: their reviews.
        items: the posteriors that `matrix` indexes.
        mean, variance: (U, D) and (D,), of the users' prior.

    Returns:
        The update.
    """
    affinity = _compute_affinity(matrix, sites.user_mean, items)
    terms = list_statistic_terms(items, matrix.gather_item_rows, sites, affinity)
    statistics = SufficientStatistics(*starmap(matrix.multiply, terms))
    users = statistics.compute_posterior(matrix.xp, mean, variance)
    return UserUpdate(matrix, users, items, sites, statistics.compute_degrees_of_freedom(users).sum(1))


def _compute_affinity[T: (Array, "Tensor")](
    matrix: InteractionMatrix[T], user_mean: T, items: GaussianPosterior[T]
) -> T:
    return matrix.compute_dot_products(user_mean, items.design) + matrix.gather_item_rows(items.bias)


def _flatten_matrices[T: (Array, "Tensor")](matrices: T) -> T:
    return matrices.reshape(len(matrices), matrices.shape[1] * matrices.shape[2])
