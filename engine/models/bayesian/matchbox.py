"""`matchbox`: Bayesian factors with features, and an ordinal likelihood with per-user thresholds.

After Stern, Herbrich and Graepel, "Matchbox: Large Scale Online Bayesian Recommendations", 2009. A rating
is the interval between thresholds that contains the affinity plus noise of variance 1. Expectation
propagation turns each interval into a Gaussian site, against the leave-one-out posterior.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from engine.core.arrays import Array
from engine.core.parameters import stored_array, stored_group
from engine.data.interactions import Histories
from engine.data.statistics import DatasetStatistics
from engine.data.user_batches import UserBatch
from engine.models.base import CriteriaPrediction, Estimate
from engine.models.bayesian.factor_fit import FactorFit, FittedUsers
from engine.models.bayesian.factors import BayesianFactorModel
from engine.models.bayesian.parameters import BayesianParameters, Likelihood, UserParameters
from engine.models.bayesian.posterior import BIAS, TRAITS, Sites, UserUpdate
from engine.models.bayesian.settings import BayesianSettings
from engine.models.levels import find_nearest_levels
from engine.training.base import create_log_range

if TYPE_CHECKING:
    from torch import Tensor

_OUTER_EDGE = 30.0  # replaces infinity
_MIN_INTERVAL_WIDTH = 0.02
_INITIAL_STD = 1.3  # of the noisy affinity
_MAX_DEVIATIONS = 4  # a rating further from its prediction is treated as this far, which keeps sites finite
_DAMPING = 0.7  # of the thresholds' Newton steps


class MatchboxSettings(BayesianSettings):
    """The settings of `matchbox`."""

    threshold_spread: float = Field(
        0.15, gt=0, description="Prior standard deviation of a user's thresholds around the shared ones"
    )


@dataclass(frozen=True)
class _OrdinalSites[T: (Array, "Tensor")](Sites[T]):
    level: T = stored_array("level")  # (N,) the index of each overall rating's level
    threshold_offsets: T = stored_array("user.offsets")  # (U, L - 1)


@dataclass(frozen=True)
class OrdinalLikelihood[T: (Array, "Tensor")](Likelihood[T]):
    """An ordered probit. Its methods are documented in `Likelihood`."""

    thresholds: T = stored_array("thresholds")  # (L - 1,) shared by all users
    initial_variance = 0.15
    fold_in_steps = item_update_steps = 5  # the sites and the thresholds must converge too

    @classmethod
    def from_levels(cls, levels: Array) -> "OrdinalLikelihood[Array]":
        """See `Likelihood.from_levels`."""
        _, frequencies = levels
        cumulative: Array = frequencies.cumsum(dtype=float)[:-1].clip(max=1 - 1e-7)
        return OrdinalLikelihood(levels, np.array([*map(NormalDist(0, _INITIAL_STD).inv_cdf, cumulative)]))

    def create_sites(
        self, history: Histories, user_mean: Array, shape: DatasetStatistics, settings: Any
    ) -> Sites[Array]:
        """See `Likelihood.create_sites`."""
        overall = history.values[:, :1]
        return _OrdinalSites(
            target=_INITIAL_STD * shape.standardise(overall)[:, 0],
            precision=np.full(len(overall), 0.8),
            user_mean=user_mean,
            level=find_nearest_levels(shape.scales[0], overall[:, 0]),
            threshold_offsets=np.zeros((len(history), len(self.thresholds))),
        )

    def update_sites(
        self, update: UserUpdate[T], settings: Any, items_include_reviews: bool
    ) -> tuple[Sites[T], T]:
        """See `Likelihood.update_sites`."""
        matrix, xp, sites = update.matrix, update.matrix.xp, update.sites
        assert isinstance(sites, _OrdinalSites)
        level, offsets = sites.level, sites.threshold_offsets
        mean, variance, *_ = update.leave_one_out(items_include_reviews)
        edges, std = _compute_edges(xp, self.thresholds + offsets), (1 + variance) ** 0.5
        low, high = ((edges[matrix.user, index] - mean) / std for index in (level, level + 1))
        shift = (low - _MAX_DEVIATIONS).clip(min=0) + (high + _MAX_DEVIATIONS).clip(max=0)
        low, high = low - shift, high - shift
        sign = 1 - 2 * (low + high > 0)  # the CDF is more precise in the lower tail
        mass = abs(_compute_normal_cdf(xp, sign * high) - _compute_normal_cdf(xp, sign * low)).clip(min=1e-9)
        low_density, high_density = (
            xp.exp(-0.5 * edge * edge) / (math.sqrt(2 * math.pi) * mass) for edge in (low, high)
        )
        slope = low_density - high_density
        curvature = (slope**2 + high * high_density - low * low_density).clip(0.02, 1) / std**2

        # A Newton step for each user's thresholds, from the reviews on either side of each.
        level_above = xp.cumsum(xp.ones_like(offsets[:1], dtype=level.dtype), 1)
        is_below, is_above = level[:, None] == level_above - 1, level[:, None] == level_above

        def sum_by_threshold(upper_edge_terms: T, lower_edge_terms: T) -> T:
            return matrix.sum_by_user(
                is_below * upper_edge_terms[:, None] + is_above * lower_edge_terms[:, None]
            )

        gradient = sum_by_threshold(high_density / std, -low_density / std)
        hessian = sum_by_threshold(
            (high_density * (high_density + high)).clip(min=0) / std**2,
            (low_density * (low_density - low)).clip(min=0) / std**2,
        )
        penalty = settings.threshold_spread**-2
        return _OrdinalSites(
            target=mean + slope / (std * curvature),
            precision=curvature / (1 - curvature * variance),
            user_mean=update.users.mean,
            level=level,
            threshold_offsets=offsets + _DAMPING * (gradient - penalty * offsets) / (hessian + penalty),
        ), xp.stack([gradient.sum(0), hessian.sum(0)])

    def update_parameters(self, statistics: T, item_degrees_of_freedom: T) -> Self:
        """See `Likelihood.update_parameters`."""
        gradient, hessian = statistics
        return replace(
            self, thresholds=self.thresholds + (_DAMPING * gradient / (hessian + 1)).clip(-0.5, 0.5)
        )


@dataclass(frozen=True)
class MatchboxUsers(UserParameters):
    """The per-user parameters of `matchbox`."""

    variance: Array = stored_array("variance")  # (U, D)
    threshold_offsets: Array = stored_array("offsets")  # (U, L - 1) from the shared thresholds


@dataclass(frozen=True)
class MatchboxParameters(BayesianParameters):
    """The parameters of `matchbox`."""

    likelihood: OrdinalLikelihood[Array] = stored_group(OrdinalLikelihood)
    users: MatchboxUsers = stored_group(MatchboxUsers, "user.{}")
    cold_start_user: MatchboxUsers = stored_group(MatchboxUsers, "cold.user.{}")


class Matchbox(BayesianFactorModel[MatchboxParameters, MatchboxUsers]):
    """Predicts the distribution of the overall rating, and no criteria."""

    name = "matchbox"
    Settings = MatchboxSettings
    parameters_type = MatchboxParameters
    likelihood_type = OrdinalLikelihood
    defines_related_items = True
    search_space: ClassVar = {
        "traits": create_log_range(2, 24),
        "feature_shrink": create_log_range(1, 100),
        "threshold_spread": create_log_range(0.03, 0.6),
    }

    @classmethod
    def fit_shared_parameters(cls, settings: Any, fit: FactorFit) -> MatchboxParameters:
        """See `BayesianFactorModel.fit_shared_parameters`."""
        no_users = MatchboxUsers.create_empty()
        return MatchboxParameters(fit.factors, fit.likelihood, no_users, no_users)

    def build_user_parameters(self, users: FittedUsers) -> MatchboxUsers:
        """See `BayesianFactorModel.build_user_parameters`."""
        assert isinstance(users.sites, _OrdinalSites)
        return MatchboxUsers(users.mean, users.table_effect, users.variance, users.sites.threshold_offsets)

    def compute_user_profiles(self, users: UserBatch) -> MatchboxUsers:
        """See `Model.compute_user_profiles`."""
        return self._resolve_users(users)

    def predict_pairs(
        self, profiles: MatchboxUsers, user_indices: Array, items: Array
    ) -> CriteriaPrediction[Array]:
        """See `Model.predict_pairs`. It passes on (P, L + 1) level edges, as z-scores of each pair."""
        factors, thresholds = self.parameters.factors, self.parameters.likelihood.thresholds
        user_mean, user_variance = profiles.mean[user_indices], profiles.variance[user_indices]
        item_mean, item_variance = self._item_means[items], factors.items.variance[items]
        item_variance[items < 0] = factors.item_prior.variance
        mean = (user_mean * item_mean)[:, TRAITS].sum(1) + user_mean[:, BIAS] + item_mean[:, BIAS]
        products = user_variance * item_mean**2 + item_variance * user_mean**2 + user_variance * item_variance
        variance = products[:, TRAITS].sum(1) + user_variance[:, BIAS] + item_variance[:, BIAS]
        edges = _compute_edges(np, thresholds + profiles.threshold_offsets[user_indices])
        edge_scores = (edges - mean[:, None]) / np.sqrt(1 + variance)[:, None]
        return CriteriaPrediction(np.empty((len(items), 0)), edge_scores)

    def aggregate(self, prediction: CriteriaPrediction[Array]) -> Estimate:
        """See `Model.aggregate`."""
        ratings, _ = self.parameters.likelihood.levels
        return Estimate.from_distributions(
            self.shape.scales[0], ratings, np.diff(_compute_normal_cdf(np, prediction.aggregation_inputs))
        )


def _compute_normal_cdf[T: (Array, "Tensor")](xp: ModuleType, scores: T) -> T:
    if xp is np:
        from scipy.special import ndtr  # slow to import, and only this model needs it

        return ndtr(scores)
    return xp.special.ndtr(scores)


def _compute_edges[T: (Array, "Tensor")](xp: ModuleType, thresholds: T) -> T:
    """Return the (U, L + 1) strictly increasing edges of the levels, from (U, L - 1) `thresholds`."""
    outer = xp.full((len(thresholds), 1), _OUTER_EDGE, dtype=thresholds.dtype, device=thresholds.device)
    edges = xp.concatenate([-outer, thresholds, outer], 1)
    for index in range(1, edges.shape[1] - 1):
        edges[:, index] = xp.maximum(edges[:, index], edges[:, index - 1] + _MIN_INTERVAL_WIDTH)
    return edges
