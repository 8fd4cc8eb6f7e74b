"""The parameters that `matchbox` and `hybrid` share.

Shapes: U users, I items, D values in a vector, K co-occurrence features, F item features, L rating levels.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group
from engine.data.interactions import Histories
from engine.data.statistics import DatasetStatistics
from engine.models.bayesian.posterior import GaussianPosterior, Sites, UserUpdate

if TYPE_CHECKING:
    from torch import Tensor


def convert_arrays(parameters: Parameters, convert: Callable[[Any], Any]) -> Any:
    """Return `parameters` with `convert` applied to each array, such as to change its dtype or library."""
    return parameters.from_arrays({key: convert(array) for key, array in parameters.to_arrays().items()})


@dataclass(frozen=True)
class Prior[T: (Array, "Tensor")](Parameters):
    """A Gaussian prior whose mean is linear in an id's history features and then its table features."""

    coefficients: T = stored_array("prior")  # (2 + K + F, D)
    variance: T = stored_array("variance")  # (D,)

    @property
    def intercept(self) -> T:
        """(D,) the mean for an id with no reviews and no table features."""
        return self.coefficients[0]

    def apply_history_features(self, features: T) -> T:
        """Return the (N, D) part of the mean that is due to (N, 2 + K) `features`."""
        return features @ self.coefficients[: features.shape[1]]

    def apply_table_features(self, features: T) -> T:
        """Return the (N, D) part of the mean that is due to (N, F) `features`."""
        return features @ self.coefficients[len(self.coefficients) - features.shape[1] :]


@dataclass(frozen=True)
class Factors[T: (Array, "Tensor")](Parameters):
    """The item posteriors, and both priors."""

    items: GaussianPosterior[T] = stored_group(GaussianPosterior, "item.{}")
    user_prior: Prior[T] = stored_group(Prior, "user_{}")
    item_prior: Prior[T] = stored_group(Prior, "item_{}")
    item_cooccurrence: T = stored_array("item.picks")  # (I, K) each item's term in its reviewers' features
    user_feature_origin: T = stored_array("user_origin")  # (1 + K,) from `fit_feature_origin`
    item_feature_range: T = stored_array("item_feature_range")  # (2, F) lower and upper bounds

    def compute_unreviewed_means(self, features: T) -> T:
        """Return (N, D) means of items with no review, from (N, F) `features` clipped to the known range."""
        low, high = self.item_feature_range
        clipped = features[:, : len(low)].clip(low, high)
        return self.item_prior.intercept + self.item_prior.apply_table_features(clipped)


@dataclass(frozen=True)
class Likelihood[T: (Array, "Tensor")](Parameters):
    """How ratings depend on the affinity. A subclass adds its parameters, and turns ratings into sites."""

    levels: T = stored_array("levels")  # (2, L) each level's mean rating, and its frequency
    initial_variance: ClassVar[float]  # of both priors
    fold_in_steps: ClassVar[int]
    item_update_steps: ClassVar[int]  # 1 is exact if a site does not depend on its prediction

    @classmethod
    def from_levels(cls, levels: Array) -> "Likelihood[Array]":
        """Return the initial parameters, for (2, L) `levels`."""
        raise NotImplementedError

    def create_sites(
        self, history: Histories, user_mean: Array, shape: DatasetStatistics, settings: Any
    ) -> Sites[Array]:
        """Start inference for U users.

        Args:
            history, user_mean: their reviews, and their (U, D) initial means.
            shape, settings: of the model.

        Returns:
            The initial sites.
        """
        raise NotImplementedError

    def update_sites(
        self, update: UserUpdate[T], settings: Any, items_include_reviews: bool
    ) -> tuple[Sites[T], T]:
        """Refine the sites.

        Args:
            update: the users' latest posteriors, with the present sites.
            settings: of the model.
            items_include_reviews: whether the item posteriors were fitted to these reviews.

        Returns:
            The new sites, and additive statistics for `update_parameters`.
        """
        raise NotImplementedError

    def update_parameters(self, statistics: T, item_degrees_of_freedom: T) -> Self:
        """Return new parameters, from an epoch's summed `statistics` and `item_degrees_of_freedom`."""
        raise NotImplementedError


@dataclass(frozen=True)
class UserParameters(Parameters):
    """What scoring needs of U users. Each model adds its own arrays."""

    mean: Array = stored_array("mean")  # (U, D)
    table_effect: Array = stored_array("table_effect")  # (U, D) the user table's part of the prior mean

    @classmethod
    def create_empty(cls) -> Self:
        """Return the parameters of no user, for a model whose shared parameters are still being fitted."""
        return cls(**{spec.name: np.empty((0, 0)) for spec in fields(cls)})


@dataclass(frozen=True)
class BayesianParameters(Parameters):
    """Each model declares the last three fields again, with its own classes."""

    factors: Factors[Array] = stored_group(Factors)
    likelihood: Likelihood[Array] = stored_group(Likelihood)
    users: UserParameters = stored_group(UserParameters)
    cold_start_user: UserParameters = stored_group(UserParameters)  # one row, for a user with no history
