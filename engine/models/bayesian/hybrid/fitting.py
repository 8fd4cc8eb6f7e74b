"""The steps of fitting `hybrid` that follow its factors. Every worker takes part."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from engine.core.arrays import Array, find_run_starts
from engine.data.interactions import Interactions
from engine.data.user_batches import UserBatch
from engine.models.bayesian.factor_fit import FactorFit
from engine.models.bayesian.hybrid.drift import AFFINITY_COLUMN, Drift
from engine.models.bayesian.hybrid.drift_fit import PilotErrors, compute_time_quantiles, fit_drift_weights
from engine.models.bayesian.hybrid.examples import sample_examples
from engine.models.bayesian.hybrid.likelihood import compute_targets
from engine.models.bayesian.hybrid.parameters import HybridParameters, HybridUsers
from engine.models.bayesian.hybrid.readout_fit import fit_readout
from engine.models.bayesian.hybrid.residual_fit import fit_residual_neighbours
from engine.models.bayesian.hybrid.residual_neighbours import ResidualNeighbours
from engine.models.bayesian.hybrid.scorer import HybridScorer
from engine.models.bayesian.parameters import convert_arrays
from engine.training.base import TrainContext

_MAX_PILOT_EPOCHS, _MAX_PILOT_HEAD_STEPS = 12, 200
_FINITE_DIFFERENCE = 0.1  # of the affinity


def fit_hybrid(settings: Any, fit: FactorFit) -> HybridParameters:
    """Return all but the per-user parameters, for `settings` and the factors in `fit`."""
    parameters = _fit_static_model(settings, fit, with_aggregation=True)
    neighbours = convert_arrays(fit_residual_neighbours(fit), _to_float32)
    drift = parameters.drift
    if settings.drift:
        quantiles = compute_time_quantiles(fit.context)
        if (weights := fit_drift_weights(quantiles, partial(_run_pilot, settings), fit.context)) is not None:
            drift = _tally_periods(settings, fit, quantiles).replace_weights(weights)
    return replace(parameters, neighbours=neighbours, drift=drift)


def _fit_static_model(settings: Any, fit: FactorFit, with_aggregation: bool) -> HybridParameters:
    """Fit a model without neighbourhood terms or drift."""
    examples, statistics = sample_examples(settings, fit)
    return HybridParameters(
        factors=fit.factors,
        likelihood=fit.likelihood,
        users=HybridUsers.create_empty(),
        cold_start_user=HybridUsers.create_empty(),
        statistics=statistics,
        readout=convert_arrays(fit_readout(settings, examples, fit, with_aggregation), _to_float32),
        neighbours=ResidualNeighbours.create_neutral(np.zeros(fit.context.shape.item_count)),
        drift=Drift.create_neutral(fit.context.shape.item_count),
    )


def _tally_periods(settings: Any, fit: FactorFit, quantiles: Array) -> Drift:
    """Return a drift model with its quantiles and tallies, and weights of 0."""
    context = fit.context
    drift = replace(Drift.create_neutral(context.shape.item_count), time_quantiles=quantiles)
    total = drift.tally_reviews(context.rows.to_histories().select_users(np.zeros(0, np.int64)), np.zeros(0))
    for block in fit.blocks:
        target = compute_targets(block.history, context.shape, settings)
        total += drift.tally_reviews(block.history, target - block.reviewer_bias)
    return replace(drift, item_tallies=context.communicator.sum(total, np.float32))


class _PilotModel(HybridScorer):
    """Has only what is needed to compute drift features and prediction errors."""

    @classmethod
    def fit_shared_parameters(cls, settings: Any, fit: FactorFit) -> HybridParameters:
        """See `BayesianFactorModel.fit_shared_parameters`."""
        drift = _tally_periods(settings, fit, compute_time_quantiles(fit.context))
        return replace(_fit_static_model(settings, fit, with_aggregation=False), drift=drift)


def _run_pilot(settings: Any, context: TrainContext, test: Interactions) -> PilotErrors:
    epoch_count = min(settings.epochs, _MAX_PILOT_EPOCHS)
    step_count = min(settings.head_steps or _MAX_PILOT_HEAD_STEPS, _MAX_PILOT_HEAD_STEPS)
    settings = settings.model_copy(update={"epochs": epoch_count, "head_steps": step_count})
    trainer = _PilotModel.create_trainer(settings, context)
    for epoch in range(epoch_count):
        trainer.run_epoch(0, epoch, lambda fraction: None)
    model = _PilotModel.from_arrays(settings, context.shape, trainer.get_parameters().to_arrays())

    is_first = find_run_starts(test.user)
    profile = model.compute_user_profiles(
        UserBatch.from_stored(test.user[is_first], context.rows.to_histories())
    )
    pairs = profile, is_first.cumsum() - 1, test.item
    features = model.build_drift_features(*pairs, test.time)
    predicted, shifted = (
        model.aggregate(model.predict_from_affinity(*pairs, features[:, AFFINITY_COLUMN] + shift)).overall
        for shift in (0, _FINITE_DIFFERENCE)
    )
    std = context.shape.rating_stds[0]
    slope = (shifted - predicted) / (_FINITE_DIFFERENCE * std)
    return PilotErrors(features, slope, (test.values[:, 0] - predicted) / std)


def _to_float32(array: Array) -> Array:
    return array.astype(np.float32)
