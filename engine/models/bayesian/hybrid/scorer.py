"""How `hybrid` scores pairs and follows updates. `model.py` adds its training."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from engine.core.arrays import Array, pad_rows, take_rows
from engine.data.interactions import Histories
from engine.data.user_batches import HistoryChange, UserBatch
from engine.models.base import CriteriaPrediction, CriteriaWeights, Estimate
from engine.models.bayesian.factor_fit import FittedUsers
from engine.models.bayesian.factors import BayesianFactorModel
from engine.models.bayesian.hybrid.aggregation import SLOPES, compute_contrasts
from engine.models.bayesian.hybrid.drift import (
    AFFINITY_COLUMN,
    FUTURE,
    INTERCEPT_COLUMN,
    PAST,
    ItemDriftFeatures,
)
from engine.models.bayesian.hybrid.given_criteria import build_given_inputs
from engine.models.bayesian.hybrid.head import Head, Levels, compute_probabilities
from engine.models.bayesian.hybrid.kernels import add_pairs
from engine.models.bayesian.hybrid.likelihood import GaussianLikelihood, compute_targets
from engine.models.bayesian.hybrid.parameters import HybridParameters, HybridUsers
from engine.models.bayesian.hybrid.residual_neighbours import NeighbourProfiles, compute_factor_affinity
from engine.models.bayesian.hybrid.signals import AFFINITY, get_side_columns, stack_signals, tally_reviews
from engine.models.bayesian.parameters import convert_arrays
from engine.models.bayesian.posterior import BIAS
from engine.ops.interaction_matrix import InteractionMatrix
from engine.ops.sums import sum_by_group


@dataclass(frozen=True)
class AggregationInputs:
    """What `aggregate` needs for P pairs, besides their criteria."""

    units: Array  # (P, H + 1) the head's pre-activations, without the part that comes through the criteria
    user_logits: Array  # (P, L)
    slopes: Array  # (P, C) the weight of each criterion


class _LinearTerms(NamedTuple):
    """Additive terms of N users or items. Each is computed once per id, and a pair's values are sums."""

    scores: Array  # (N, C) of the criteria's z-scores
    units: Array  # (N, H + 1) of `AggregationInputs.units`
    slopes: Array  # (N, C) of `AggregationInputs.slopes`


class _Profile(NamedTuple):
    history: Histories
    users: HybridUsers
    neighbours: NeighbourProfiles | None
    terms: _LinearTerms
    logits: Array  # (U, L)


class HybridScorer(BayesianFactorModel[HybridParameters, HybridUsers]):
    """Its cached item tables have I + 1 rows, so that index -1 selects an unknown item."""

    parameters_type = HybridParameters
    likelihood_type = GaussianLikelihood
    has_criteria = True
    max_pairs_per_call = 1 << 30  # its kernels make no large intermediate arrays

    @property
    def has_drivers(self) -> bool:
        """See `Model.has_drivers`."""
        return bool(self.parameters.readout.aggregation.slopes.any())

    @property
    def uses_dates(self) -> bool:
        """See `Model.uses_dates`."""
        return bool(len(self.parameters.drift.time_quantiles))

    def build_user_parameters(self, users: FittedUsers) -> HybridUsers:
        """See `BayesianFactorModel.build_user_parameters`."""
        parameters, history, count = self.parameters, users.history, len(users.history)
        residual = self._compute_targets(history) - parameters.factors.items.mean[history.item, BIAS]
        tallies = InteractionMatrix.from_histories(history).sum_by_user(
            tally_reviews(history, residual, self.shape)
        )
        effects, drift = np.zeros((count, 1 + self.shape.criterion_count)), np.zeros(count)
        if self.has_drivers:
            effects, _ = self._infer_user_effects(history)
        if (weights := parameters.drift.user_weights[FUTURE]).any():
            drift = self._build_user_drift(history, users.mean, np.arange(count), np.ones(count)) @ weights
        statistics = parameters.statistics.summarise_users(tallies)
        return HybridUsers(users.mean, users.table_effect, statistics, effects, drift)

    def compute_user_profiles(self, users: UserBatch) -> _Profile:
        """See `Model.compute_user_profiles`."""
        history, resolved, neighbours = users.history, self._resolve_users(users), None
        if self.parameters.neighbours.weights.any():
            residuals = self._compute_residuals(history, resolved.mean)
            neighbours = self.parameters.neighbours.build_profiles(history, residuals)
        signals = np.column_stack([resolved.mean[:, BIAS], resolved.statistics])
        user_columns, _ = self._side_columns
        terms = self._compute_terms(signals, user_columns, resolved.aggregation_effects, add_constants=True)
        logits = self._head.compute_user_logits(self._levels.compute_preferences(resolved.statistics))
        return _Profile(history, resolved, neighbours, terms, logits.astype(np.float32))

    def predict_pairs(self, profiles: _Profile, user_indices: Array, items: Array) -> CriteriaPrediction:
        """See `Model.predict_pairs`."""
        affinity = self._compute_current_affinity(profiles, user_indices, items)
        return self.predict_from_affinity(profiles, user_indices, items, affinity)

    def predict_criteria_at_times(
        self, users: UserBatch, user_indices: Array, items: Array, times: Array
    ) -> CriteriaPrediction:
        """See `Model.predict_criteria_at_times`."""
        profile, drift = self.compute_user_profiles(users.select_reviews()), self.parameters.drift
        is_past, affinity = times <= drift.time_quantiles.max(initial=-np.inf), np.empty(len(items))
        affinity[~is_past] = self._compute_current_affinity(profile, user_indices[~is_past], items[~is_past])
        if is_past.any():
            features = self.build_drift_features(
                profile, user_indices[is_past], items[is_past], times[is_past]
            )
            affinity[is_past] = features[:, AFFINITY_COLUMN] + features @ drift.weights[PAST]
        return self.predict_from_affinity(profile, user_indices, items, affinity)

    def predict_from_affinity(
        self, profile: _Profile, user_indices: Array, items: Array, affinity: Array
    ) -> CriteriaPrediction[AggregationInputs]:
        """Finish the criteria stage.

        Args:
            profile, user_indices, items: P pairs, as for `criteria`.
            affinity: (P,).

        Returns:
            The prediction.
        """
        user_terms, item_terms, affinity_terms = profile.terms, self._item_terms, self._affinity_terms
        scores = add_pairs(
            user_terms.scores, user_indices, item_terms.scores, items, affinity, affinity_terms.scores[0]
        )
        units = add_pairs(
            user_terms.units, user_indices, item_terms.units, items, affinity, affinity_terms.units[0]
        )
        slopes = user_terms.slopes.take(user_indices, 0) + item_terms.slopes.take(items, 0)
        inputs = AggregationInputs(units, profile.logits.take(user_indices, 0), slopes)
        return CriteriaPrediction(
            self.shape.unstandardise(scores.astype(np.float64, order="F"), first_column=1), inputs
        )

    def aggregate(self, prediction: CriteriaPrediction[AggregationInputs]) -> Estimate:
        """See `Model.aggregate`."""
        inputs = prediction.aggregation_inputs
        shift = np.einsum(
            "pc,pc->p", inputs.slopes, self.shape.standardise(prediction.criteria, first_column=1)
        )
        probabilities = compute_probabilities(
            self._head, inputs.units, shift, inputs.user_logits, self._levels
        )
        return self._to_estimate(probabilities)

    def aggregate_known_criteria(
        self, users: UserBatch, user_indices: Array, items: Array, criteria: Array
    ) -> tuple[Array, Estimate]:
        """See `Model.aggregate_known_criteria`."""
        profile, readout = self.compute_user_profiles(users.select_reviews()), self.parameters.readout
        assert readout.given_criteria_head is not None, "has_drivers must be true"
        signals = stack_signals(
            self._compute_affinity(profile, user_indices, items),
            (profile.users.mean[user_indices, BIAS], self._item_means[items, BIAS]),
            (profile.users.statistics[user_indices], self._item_statistics[items]),
        )
        effects = profile.users.aggregation_effects[user_indices] + take_rows(
            readout.aggregation.item_effects, items
        )
        predicted, known = (
            readout.criteria.predict_scores(signals),
            self.shape.standardise(criteria, first_column=1),
        )
        inputs = build_given_inputs(readout.aggregation, signals, predicted, known, effects, self._levels)
        criteria = np.where(
            np.isnan(criteria), self.shape.unstandardise(inputs.criteria, first_column=1), criteria
        )
        return criteria, self._to_estimate(
            inputs.predict_probabilities(readout.given_criteria_head, self._levels)
        )

    def compute_user_criteria_weights(self, user: UserBatch | None) -> CriteriaWeights:
        """See `Model.compute_user_criteria_weights`."""
        aggregation = self.parameters.readout.aggregation
        mean, variance = aggregation.slopes, aggregation.slope_variance
        if user is not None:
            (effects,), (precision,) = self._infer_user_effects(user.history.select_reviews())
            mean = mean + effects[SLOPES]
            variance = variance + aggregation.noise_variance * np.linalg.inv(precision).diagonal()[SLOPES]
        return CriteriaWeights(mean, np.sqrt(variance))

    def compute_item_criteria_weights(self, item: int) -> Array:
        """See `Model.compute_item_criteria_weights`."""
        aggregation = self.parameters.readout.aggregation
        return aggregation.slopes + aggregation.item_effects[item, SLOPES]

    def build_drift_features(
        self, profile: _Profile, user_indices: Array, items: Array, time: Array
    ) -> Array:
        """Describe P pairs for the drift model.

        Args:
            profile, user_indices, items: as for `criteria`.
            time: (P,).

        Returns:
            (P, T) features.
        """
        position = self.parameters.drift.compute_positions(time)
        affinity = self._compute_affinity(profile, user_indices, items)
        user_features = self._build_user_drift(profile.history, profile.users.mean, user_indices, position)
        item_features = self._item_drift.build_features(items, position)
        return np.column_stack([np.ones(len(items)), affinity, user_features, item_features])

    def get_embeddings(self, side: Literal["user", "item"]) -> Array:
        """See `Trainable.get_embeddings`. Items are close if they are rated alike, by the same users."""
        embeddings = super().get_embeddings(side)
        if side == "user":
            return embeddings
        rank = 1 + len(embeddings) // 16  # in a small catalogue, further components are noise
        vectors = self.parameters.factors.item_cooccurrence[:, :rank]
        return np.hstack([embeddings, vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)])

    def apply_history_change(self, change: HistoryChange) -> HybridParameters:
        """See `Trainable.apply_history_change`."""
        statistics, drift = self.parameters.statistics, self.parameters.drift
        tallies, period_tallies = statistics.item_tallies.copy(), drift.item_tallies.copy()
        user_bias = take_rows(self.parameters.users.mean, change.row)[:, BIAS]
        for sign, rows in (
            (1, change.after.select_rows(change.added)),
            (-1, change.before.select_rows(change.removed)),
        ):
            residual = self._compute_targets(rows) - user_bias[rows.user_index]
            tallies += sign * sum_by_group(rows.item, tally_reviews(rows, residual, self.shape), len(tallies))
            if self.uses_dates:
                period_tallies += sign * drift.tally_reviews(rows, residual)
        return replace(
            super().apply_history_change(change),
            statistics=replace(statistics, item_tallies=tallies),
            drift=replace(drift, item_tallies=period_tallies),
        )

    def _compute_affinity(self, profile: _Profile, user_indices: Array, items: Array) -> Array:
        """Return (P,) the affinity without drift."""
        means, neighbours = self._item_means, self.parameters.neighbours
        affinity = compute_factor_affinity(profile.users.mean, user_indices, means, items % len(means))
        if profile.neighbours:
            item_based, user_based = neighbours.compute_terms(profile.neighbours, user_indices, items)
            affinity += item_based * neighbours.weights[0] + user_based * neighbours.weights[1]
        return affinity

    def _compute_current_affinity(self, profile: _Profile, user_indices: Array, items: Array) -> Array:
        affinity = self._compute_affinity(profile, user_indices, items)
        if self.uses_dates:
            affinity *= 1 + self.parameters.drift.pair_weights[FUTURE, AFFINITY_COLUMN]
            affinity += profile.users.drift[user_indices] + self._current_item_drift[items]
        return affinity

    def _compute_targets(self, history: Histories) -> Array:
        return compute_targets(history, self.shape, self.settings)

    def _compute_residuals(self, history: Histories, mean: Array) -> Array:
        affinity = compute_factor_affinity(
            mean, history.user_index, self.parameters.factors.items.mean, history.item
        )
        return self._compute_targets(history) - affinity

    def _infer_user_effects(self, history: Histories) -> tuple[Array, Array]:
        scores = self.shape.standardise(history.values)
        return self.parameters.readout.aggregation.infer_user_effects(history, scores)

    def _build_user_drift(
        self, history: Histories, mean: Array, user_indices: Array, position: Array
    ) -> Array:
        residuals = self._compute_residuals(history, mean)
        return self.parameters.drift.build_user_features(
            history, residuals, mean[:, BIAS], user_indices, position
        )

    def _compute_terms(
        self, signals: Array, columns: Array, effects: Array, add_constants: bool = False
    ) -> _LinearTerms:
        """Compute the terms of ids with these `columns` of the signals. One side must add the constants."""
        head, readout = self._head, self.parameters.readout
        signals, contrasts = signals.astype(np.float64, copy=False), compute_contrasts(effects)
        scores, units = signals @ readout.criteria.weight[columns], signals @ head.input_weight[columns]
        slopes = contrasts + readout.aggregation.slopes.astype(np.float64)
        if add_constants:
            scores, units = scores + readout.criteria.bias, units + head.input_bias
        # `aggregate` adds the weighted criteria to the affinity, so this side's part is subtracted here. Its
        # contrasts then apply only to the other side's part: on its own part they would repeat its bias.
        units -= np.einsum("nc,nc->n", slopes, scores)[:, None] * head.input_weight[AFFINITY]
        terms = scores, units, slopes if add_constants else contrasts
        return _LinearTerms(*(array.astype(np.float32) for array in terms))

    def _to_estimate(self, probabilities: Array) -> Estimate:
        ratings, _ = self.parameters.likelihood.levels
        return Estimate.from_distributions(self.shape.scales[0], ratings, probabilities)

    @cached_property
    def _levels(self) -> Levels:
        return Levels.from_table(self.parameters.likelihood.levels, self.shape)

    @cached_property
    def _head(self) -> Head[Array]:
        return convert_arrays(self.parameters.readout.head, lambda array: array.astype(np.float64))

    @cached_property
    def _side_columns(self) -> tuple[Array, Array]:
        return get_side_columns(len(self._head.input_weight))

    @cached_property
    def _item_statistics(self) -> Array:
        statistics = self.parameters.statistics
        return statistics.summarise_items(pad_rows(statistics.item_tallies, len(self._item_means)))

    @cached_property
    def _item_terms(self) -> _LinearTerms:
        signals = np.column_stack([self._item_means[:, BIAS], self._item_statistics])
        _, item_columns = self._side_columns
        effects = pad_rows(self.parameters.readout.aggregation.item_effects, len(signals))
        return self._compute_terms(signals, item_columns, effects)

    @cached_property
    def _affinity_terms(self) -> _LinearTerms:
        """One row, per unit of affinity."""
        return self._compute_terms(
            np.ones((1, 1)), np.array([AFFINITY]), np.zeros((1, 1 + self.shape.criterion_count))
        )

    @cached_property
    def _item_drift(self) -> ItemDriftFeatures:
        review_counts = np.append(self.parameters.statistics.item_counts, 0)
        return ItemDriftFeatures(self.parameters.drift, self._item_means[:, BIAS], review_counts)

    @cached_property
    def _current_item_drift(self) -> Array:
        drift, count = self.parameters.drift, len(self._item_means)
        features = self._item_drift.build_features(np.arange(count), np.ones(count))
        return features @ drift.item_weights[FUTURE] + drift.pair_weights[FUTURE, INTERCEPT_COLUMN]
