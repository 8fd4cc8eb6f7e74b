"""The distribution of the overall rating when some criteria are known: a second head, on the aggregation."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array
from engine.models.bayesian.hybrid.aggregation import Aggregation, add_intercept, build_curve_features
from engine.models.bayesian.hybrid.head import Head, Levels, compute_probabilities
from engine.models.bayesian.hybrid.signals import AFFINITY, FIRST_STATISTIC, USER_BIAS

_HISTOGRAM_BANDWIDTH = 0.7  # in levels
_MISSING_VARIANCE = 0.4  # an initial estimate of the variance that is added if all criteria are missing
_DEGREES_OF_FREEDOM = 3.0  # of the Student's t distribution that gives the prior logits


@dataclass(frozen=True)
class GivenCriteriaInputs:
    """The inputs of the second head for P pairs."""

    signals: Array  # (P, G)
    prior_logits: Array  # (P, L)
    criteria: Array  # (P, C) z-scores, with the missing ones imputed

    def predict_probabilities(self, head: Head[Array], levels: Levels) -> Array:
        """Return the (P, L) probabilities of the `levels` according to `head`."""
        assert head.prior_weight is not None
        preferences = levels.compute_preferences(self.signals[:, FIRST_STATISTIC:])
        logits = head.compute_user_logits(preferences) + head.prior_weight * self.prior_logits
        units = self.signals @ head.input_weight + head.input_bias
        return compute_probabilities(head, units, np.zeros(len(units)), logits, levels)


def build_given_inputs(
    aggregation: Aggregation, signals: Array, predicted: Array, known: Array, effects: Array, levels: Levels
) -> GivenCriteriaInputs:
    """Prepare P pairs for the second head.

    Args:
        aggregation, levels: of the model.
        signals: (P, S) as for the first head.
        predicted, known: (P, C) z-scores of the criteria. `known` has NaN for a missing one.
        effects: (P, 1 + C) the sum of the user's and the item's.

    Returns:
        The inputs.
    """
    criteria, is_missing = aggregation.impute_criteria(known, predicted), np.isnan(known)
    random_effect = np.einsum("pd,pd->p", add_intercept(criteria), effects)
    estimate = build_curve_features(criteria) @ aggregation.curve + random_effect
    missing_fraction, mean = is_missing.mean(1, keepdims=True), criteria.mean(1, keepdims=True)
    contrast = criteria - mean
    # The estimate takes the affinity's column. The biases and the user's level statistics keep theirs.
    split = FIRST_STATISTIC + len(levels.scores)
    blocks = [estimate, signals[:, USER_BIAS:split], signals[:, AFFINITY], random_effect]
    blocks += [mean, contrast, contrast.min(1), contrast.max(1), missing_fraction, is_missing]
    blocks += [signals[:, split:], _build_level_histogram(criteria, levels)]
    inputs = np.concatenate([np.atleast_2d(block.T) for block in blocks], dtype=np.float32).T
    variance = aggregation.noise_variance + _MISSING_VARIANCE * missing_fraction**2
    distance = (levels.scores - estimate[:, None]) ** 2 / variance
    prior_logits = -(_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(distance / _DEGREES_OF_FREEDOM)
    return GivenCriteriaInputs(inputs, prior_logits, criteria)


def _build_level_histogram(criteria: Array, levels: Levels) -> Array:
    """Return (P, L) the smoothed fraction of the criteria at each level. Users often repeat one overall."""
    inverse_width = np.float32(1 / (_HISTOGRAM_BANDWIDTH * np.ptp(levels.scores) / len(levels.scores) + 1e-6))
    scaled, centres = (inverse_width * scores.astype(np.float32) for scores in (criteria.T, levels.scores))
    return np.array([np.exp(-np.minimum((scaled - centre) ** 2, 30)).mean(0) for centre in centres]).T
