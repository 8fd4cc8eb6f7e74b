"""Fitting the `Readout`: the criteria's regression, the aggregation and the heads."""

from typing import Any

import numpy as np

from engine.core.arrays import Array
from engine.core.tensors import limit_to_one_thread
from engine.core.threads import map_parallel
from engine.models.bayesian.factor_fit import FactorFit
from engine.models.bayesian.hybrid.aggregation import Aggregation
from engine.models.bayesian.hybrid.aggregation_fit import fit_aggregation
from engine.models.bayesian.hybrid.examples import Examples
from engine.models.bayesian.hybrid.given_criteria import build_given_inputs
from engine.models.bayesian.hybrid.head import Head, Levels
from engine.models.bayesian.hybrid.head_fit import HeadExamples, fit_head, fit_standardisation
from engine.models.bayesian.hybrid.parameters import Readout
from engine.models.bayesian.hybrid.signals import AFFINITY, CriteriaRegression, get_count_columns
from engine.models.bayesian.settings import BayesianStream
from engine.models.levels import find_nearest_levels

_CRITERIA_PENALTY = 200.0  # on standardised signals
# In units of `head_shrink`. Most signals are weak, and the head would fit their noise. The counts set the
# width of a distribution, and known criteria are informative.
_SIGNAL_PENALTY, _COUNT_PENALTY, _GIVEN_CRITERIA_PENALTY = 5.0, 0.5, 1.0
_MIN_REVIEWS_WITH_CRITERIA = 10  # to fit the aggregation
_DROPOUT_FRACTION = 0.3  # of the examples, in which a random fraction of the criteria is masked


def fit_readout(settings: Any, examples: Examples, fit: FactorFit, with_aggregation: bool) -> Readout:
    """Fit the readout. Two workers or threads fit one head each.

    Args:
        settings, fit: the model's settings and trained factors.
        examples: the same on every worker.
        with_aggregation: whether to fit the aggregation and the second head, if enough criteria are rated.

    Returns:
        The same readout on every worker.
    """
    context, shape, signals = fit.context, fit.context.shape, examples.signals.copy()
    levels = Levels.from_table(fit.likelihood.levels, shape)
    scores, level = (
        shape.standardise(examples.ratings),
        find_nearest_levels(shape.scales[0], examples.ratings[:, 0]),
    )
    criterion_scores = scores[:, 1:]
    criteria = context.communicator.all_gather(_fit_criteria(signals, criterion_scores))[0]
    aggregation = Aggregation.create_neutral(shape.item_count, shape.criterion_count)
    penalties = np.full(signals.shape[1], _SIGNAL_PENALTY)
    penalties[get_count_columns(len(penalties))] = _COUNT_PENALTY
    training_sets = [HeadExamples(signals, level, penalties)]

    mask = np.isfinite(criterion_scores).any(1)
    if with_aggregation and mask.sum() >= _MIN_REVIEWS_WITH_CRITERIA:
        aggregation, effects = fit_aggregation(scores[mask], examples.users[mask], examples.items[mask], fit)
        effects[examples.is_cold_start[mask]] = 0
        rng = context.create_shared_rng(BayesianStream.CRITERIA_DROPOUT)
        predicted, known = criteria.predict_scores(signals), _drop_criteria(criterion_scores[mask], rng)
        inputs = build_given_inputs(aggregation, signals[mask], predicted[mask], known, effects, levels)
        penalties = np.full(inputs.signals.shape[1], _GIVEN_CRITERIA_PENALTY)
        training_sets.append(HeadExamples(inputs.signals, level[mask], penalties, inputs.prior_logits))
        # The aggregate stage receives the criteria as users see them: clipped to their scales.
        clipped = shape.standardise(shape.unstandardise(predicted, first_column=1), first_column=1)
        signals[:, AFFINITY] += (clipped - predicted) @ aggregation.slopes

    def fit_one_head(training_set: HeadExamples) -> Head[Array]:
        return fit_head(settings, training_set, levels, context)

    with limit_to_one_thread():
        head, *others = context.communicator.distribute_jobs(
            lambda jobs: map_parallel(fit_one_head, jobs), training_sets
        )
    return Readout(criteria, aggregation, head, given_criteria_head=others[0] if others else None)


def _fit_criteria(signals: Array, scores: Array) -> CriteriaRegression:
    """Fit each criterion by ridge regression on the reviews that rate it."""
    centre, scale = fit_standardisation(signals)
    design = np.ones((len(signals), len(centre) + 1))
    np.subtract(signals, centre, out=design[:, :-1])
    gram, right_sides = design.T @ design, np.nan_to_num(scores).T @ design
    penalty = np.diag([*_CRITERIA_PENALTY * scale**2, 1e-3])
    solutions = np.zeros((design.shape[1], scores.shape[1]))
    for index, column in enumerate(scores.T):
        unrated = design[np.isnan(column)]
        solutions[:, index] = np.linalg.solve(gram - unrated.T @ unrated + penalty, right_sides[index])
    weight, intercept = solutions[:-1], solutions[-1]
    return CriteriaRegression(weight, intercept - centre @ weight)


def _drop_criteria(scores: Array, rng: np.random.Generator) -> Array:
    """Return (N, C) `scores` with random entries set to NaN. Each row keeps at least one."""
    rate = rng.random((len(scores), 1)) * (rng.random((len(scores), 1)) < _DROPOUT_FRACTION)
    draw = np.where(np.isnan(scores), -1, rng.random(scores.shape))
    return np.where((draw < rate) & (draw < draw.max(1, keepdims=True)), np.nan, scores)
