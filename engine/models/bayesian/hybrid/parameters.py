"""The parameters of `hybrid`. Shapes: U users, C criteria, M review features."""

from dataclasses import dataclass

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group
from engine.models.bayesian.hybrid.aggregation import Aggregation
from engine.models.bayesian.hybrid.drift import Drift
from engine.models.bayesian.hybrid.head import Head
from engine.models.bayesian.hybrid.likelihood import GaussianLikelihood
from engine.models.bayesian.hybrid.residual_neighbours import ResidualNeighbours
from engine.models.bayesian.hybrid.signals import CriteriaRegression, RatingStatistics
from engine.models.bayesian.parameters import BayesianParameters, UserParameters


@dataclass(frozen=True)
class HybridUsers(UserParameters):
    """The per-user parameters of `hybrid`."""

    statistics: Array = stored_array("habits")  # (U, M + 2) from `RatingStatistics.summarise_users`
    aggregation_effects: Array = stored_array(
        "importance"
    )  # (U, 1 + C) from `Aggregation.infer_user_effects`
    drift: Array = stored_array("drift")  # (U,) the user's shift of the affinity after the training period


@dataclass(frozen=True)
class Readout(Parameters):
    """Everything that maps signals to ratings."""

    criteria: CriteriaRegression = stored_group(CriteriaRegression, "criteria.{}")
    aggregation: Aggregation = stored_group(Aggregation)
    head: Head[Array] = stored_group(Head, "head.{}")
    # For pairs with known criteria. None if too few reviews rate a criterion.
    given_criteria_head: Head[Array] | None = stored_group(Head, "given/head.{}", optional=True)


@dataclass(frozen=True)
class HybridParameters(BayesianParameters):
    """The parameters of `hybrid`."""

    likelihood: GaussianLikelihood[Array] = stored_group(GaussianLikelihood)
    users: HybridUsers = stored_group(HybridUsers, "user.{}")
    cold_start_user: HybridUsers = stored_group(HybridUsers, "cold.user.{}")
    statistics: RatingStatistics = stored_group(RatingStatistics)
    readout: Readout = stored_group(Readout)
    neighbours: ResidualNeighbours = stored_group(ResidualNeighbours)
    drift: Drift = stored_group(Drift)
