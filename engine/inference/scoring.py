"""A query's adjustments to the match score, which is retrieval probability times predicted satisfaction."""

import numpy as np
from scipy.special import log_expit

from engine.core.arrays import Array
from engine.inference.payloads import RankingOptions
from engine.models.base import Model

_PROBIT_SCALE = 1.7  # sigmoid(1.7 z) approximates the standard normal CDF
# Multiplies the score of an item that is predicted to be disliked. It is a constant, so that a score does not
# depend on the other candidates, and larger than the retriever's factor for an item that was rated badly.
DISLIKE_FACTOR = 1e-9


def compute_criterion_scores(model: Model, criteria: Array) -> Array:
    """Return the approximate log probability that each of (P, C) `criteria` exceeds its mean in `model`."""
    return log_expit(_PROBIT_SCALE * model.shape.standardise(criteria, first_column=1))


def compute_criterion_exponents(weights: Array) -> Array:
    """Return the (C,) coefficients of the criterion scores in the log score, for a query's `weights`.

    The overall rating already gives each criterion a share of 1 / C. A weight of 0 removes that share, and
    each unit above 1 multiplies the score by the criterion's probability once more.
    """
    return np.where(weights > 1, weights - 1, (weights - 1) / len(weights))


def scores_by_match(ranking: RankingOptions) -> bool:
    """Return whether `adjust_scores` leaves the match scores unchanged under `ranking`."""
    return ranking.weights is None and ranking.boosts is None and ranking.rank_by != "rating"


def adjust_scores(
    model: Model, ranking: RankingOptions, items: Array, match_scores: Array, overall: Array, criteria: Array
) -> Array:
    """Return the (P,) scores of P pairs under a query's weights, boosts and `rank_by`.

    Args:
        model: supplies the ratings' means and standard deviations.
        ranking: the query's options.
        items, match_scores, overall: (P,) item indices, match scores and predicted overall ratings.
        criteria: (P, C) predicted criteria.
    """
    log_factors = np.zeros(len(items))
    if ranking.weights is not None:
        exponents = compute_criterion_exponents(ranking.weights)
        log_factors += compute_criterion_scores(model, criteria) @ exponents
    if ranking.boosts is not None:
        log_factors += np.log(ranking.boosts.get_factors(items))
    if ranking.rank_by == "rating":
        return overall + log_factors * model.shape.rating_stds[0]
    return match_scores * np.exp(log_factors)
