"""The head: a network with one hidden layer, from S signals to a logit for each of the L rating levels.

It has H rectified units and then one linear unit. The linear unit adds a multiple of each level's z-score to
its logit. That shifts the whole distribution, which is all that a small data set supports.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.data.statistics import DatasetStatistics
from engine.models.bayesian.hybrid.kernels import apply_output_layer
from engine.models.bayesian.hybrid.signals import AFFINITY

if TYPE_CHECKING:
    from torch import Tensor

HIDDEN_UNITS, LINEAR_UNIT = slice(-1), -1


class Levels(NamedTuple):
    """The levels of the overall rating."""

    scores: Array  # (L,) z-scores
    frequencies: Array  # (L,) in the training reviews

    @classmethod
    def from_table(cls, table: Array, shape: DatasetStatistics) -> Self:
        """Return the levels in the (2, L) `table` of a likelihood, standardised by `shape`."""
        ratings, frequencies = table
        return cls(shape.standardise(ratings[:, None])[:, 0], frequencies.astype(np.float64))

    def compute_preferences(self, user_statistics: Array) -> Array:
        """Return (U, L) log ratios of users' level frequencies to the global ones, from `user_statistics`."""
        differences = user_statistics[:, : len(self.scores)]
        return np.log((differences / self.frequencies + 1).clip(min=1e-3))


@dataclass(frozen=True)
class Head[T: (Array, "Tensor")](Parameters):
    """The weights of a head."""

    input_weight: T = stored_array("in")  # (S, H + 1)
    input_bias: T = stored_array("in_bias")  # (H + 1,)
    output_weight: T = stored_array("out")  # (H, L)
    score_weight: T = stored_array("tilt")  # (H, 1) times the levels' z-scores, added to `output_weight`
    output_bias: T = stored_array("out_bias")  # (L,)
    preference_weight: T = stored_array("favour")  # (1,) of `Levels.compute_preferences` in the logits
    prior_weight: T | None = stored_array("sharpness", optional=True)  # (1,) of prior logits, if it takes any

    def compute_user_logits(self, preferences: T) -> T:
        """Return the (U, L) part of the logits that depends only on users' (U, L) `preferences`."""
        return self.output_bias + self.preference_weight * preferences


def compute_probabilities(
    head: Head[Array], units: Array, affinity_shift: Array, base_logits: Array, levels: Levels
) -> Array:
    """Finish the forward pass for P pairs.

    Args:
        head, levels: the weights, and the levels that they were fitted for.
        units: (P, H + 1) the first layer's pre-activations.
        affinity_shift: (P,) a change to the affinity signal that `units` does not include yet.
        base_logits: (P, L) added to the output.

    Returns:
        (P, L) the probability of each level.
    """
    weight = np.vstack([head.output_weight + head.score_weight * levels.scores, levels.scores]).T
    return softmax(
        apply_output_layer(units, affinity_shift, head.input_weight[AFFINITY], weight, base_logits), axis=1
    )
