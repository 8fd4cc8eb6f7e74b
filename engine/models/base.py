"""The interface of a rating model to the criteria and aggregate stages. It sees reviews, never events.

P is the number of user-item pairs, C the number of criteria, and L the number of levels of the overall scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from engine.core.arrays import Array, split_range
from engine.core.parameters import Parameters
from engine.data.interactions import Histories, Interactions
from engine.data.scale import Scale
from engine.data.user_batches import UserBatch
from engine.models.levels import compute_satisfaction, is_disliked, summarise_distributions
from engine.training.base import Trainable, ValidationMetric

_VALIDATION_CHUNK_SIZE = 16_384


@dataclass(frozen=True)
class CriteriaPrediction[H]:
    """The output of the criteria stage.

    Attributes:
        criteria: (P, C) ratings on their scales. C is 0 if the model predicts none.
        hidden: the other inputs of the model's `aggregate`: an array with P rows, or a frozen dataclass of
            such arrays. It is pickled between processes, so the class must be defined at module level.
    """

    criteria: Array
    aggregation_inputs: H


@dataclass(frozen=True)
class Estimate:
    """The predicted overall rating. Only a model with `has_distributions` fills the optional fields.

    Attributes:
        overall: (P,) the expected rating.
        median, std: (P,) the median and the standard deviation.
        probabilities: (P, L) the probability of each level.
    """

    overall: Array
    median: Array | None = None
    std: Array | None = None
    probabilities: Array | None = None

    @classmethod
    def from_distributions(cls, scale: Scale, level_ratings: Array, probabilities: Array) -> Self:
        """Return the estimate for (P, L) `probabilities` of the (L,) `level_ratings` on `scale`."""
        return cls(*summarise_distributions(scale, level_ratings, probabilities), probabilities)


@dataclass(frozen=True)
class CriteriaWeights:
    """The (C,) mean and standard deviation of each criterion's effect on the overall rating, in z-scores."""

    mean: Array
    std: Array


def select_pairs[T](batch: T, pair_indices: Array | slice) -> T:
    """Return the rows `pair_indices` of every array in `batch`, a dataclass of per-pair arrays."""
    return _combine_arrays(lambda arrays: arrays[0][pair_indices], [batch])


def concatenate_pairs[T](batches: Sequence[T]) -> T:
    """Return the field-by-field concatenation of `batches`, which are dataclasses of per-pair arrays."""
    return batches[0] if len(batches) == 1 else _combine_arrays(np.concatenate, batches)


def _combine_arrays(combine: Callable[[Sequence[Array]], Array], batches: Sequence[Any]) -> Any:
    """Apply `combine` to the corresponding arrays of nested dataclasses. A field that is None stays None."""
    first = batches[0]
    if isinstance(first, np.ndarray):
        return combine(batches)
    if first is None:
        return None
    columns = {spec.name: [getattr(batch, spec.name) for batch in batches] for spec in fields(first)}
    return type(first)(**{name: _combine_arrays(combine, column) for name, column in columns.items()})


class Model[P: Parameters](Trainable[P]):
    """A rating model. A subclass implements `create_trainer`, `compute_user_profiles` and `predict_pairs`.

    Attributes:
        has_criteria: whether it predicts the criteria.
        has_distributions: whether it predicts the probability of each level.
        pairs_at_once: the maximum P in `predict_pairs`. The default keeps a network in the CPU cache.
    """

    has_criteria: ClassVar[bool] = False
    has_distributions: ClassVar[bool] = False
    max_pairs_per_call: ClassVar[int] = 1024

    @property
    def has_drivers(self) -> bool:
        """Whether it implements `aggregate_known_criteria`, `user_weights` and `item_weights`."""
        return False

    @property
    def uses_dates(self) -> bool:
        """Whether `predict_criteria_at_times` differs from `predict_criteria`."""
        return False

    @classmethod
    def get_phase_metrics(cls, settings: Any) -> tuple[ValidationMetric, ...]:
        """See `Trainable.get_phase_metrics`."""
        return ("rmse",)

    def compute_user_profiles(self, users: UserBatch) -> Any:
        """Return what `predict_pairs` needs to know about `users`, computed once for all of their pairs."""
        raise NotImplementedError

    def predict_pairs(self, profiles: Any, user_indices: Array, items: Array) -> CriteriaPrediction:
        """Predict the criteria of at most `max_pairs_per_call` pairs.

        Args:
            profiles: the result of `compute_user_profiles` for a batch of users.
            user_indices: (P,) indices into that batch.
            items: (P,) catalogue indices; -1 for an unknown item.

        Returns:
            The criteria, and the other inputs of `aggregate`.
        """
        raise NotImplementedError

    def aggregate(self, prediction: CriteriaPrediction) -> Estimate:
        """Return the overall rating. By default, `prediction.aggregation_inputs` is its (P, 1) z-scores."""
        return Estimate(self.shape.unstandardise(prediction.aggregation_inputs)[:, 0])

    def predict_satisfaction(self, estimate: Estimate) -> Array:
        """Return (P,) the mean of the probabilities of a like and of a top rating in `estimate`; above 0."""
        return compute_satisfaction(self.shape, estimate.overall, estimate.probabilities)

    def predict_dislikes(self, estimate: Estimate) -> Array:
        """Return (P,) whether the median in `estimate` is below the middle of the scale.

        Without a distribution, the median is the scale's nearest value to `overall`, as in `stars`.
        """
        scale = self.shape.scales[0]
        return is_disliked(
            scale, scale.snap(estimate.overall) if estimate.median is None else estimate.median
        )

    def predict_criteria(self, users: UserBatch, user_indices: Array, items: Array) -> CriteriaPrediction:
        """Predict the criteria of any number of pairs.

        Args:
            users: a batch of users. Events in their histories are ignored.
            user_indices: (P,) indices into `users`.
            items: (P,) catalogue indices; -1 for an unknown item.

        Returns:
            The input of `aggregate`.
        """
        profiles, pair_chunks = (
            self.compute_user_profiles(users.select_reviews()),
            split_range(len(items), self.max_pairs_per_call),
        )
        return concatenate_pairs(
            [self.predict_pairs(profiles, user_indices[chunk], items[chunk]) for chunk in pair_chunks]
        )

    def predict_criteria_at_times(
        self, users: UserBatch, user_indices: Array, items: Array, times: Array
    ) -> CriteriaPrediction:
        """Return `predict_criteria(users, user_indices, items)` at the (P,) `times`; NaN means now."""
        return self.predict_criteria(users, user_indices, items)

    def compute_validation_errors(self, histories: Histories, validation_rows: Interactions) -> Array:
        """See `Trainable.compute_validation_errors`."""
        ratings = []
        for chunk in split_range(len(validation_rows), _VALIDATION_CHUNK_SIZE):
            users, user_indices = np.unique(validation_rows.user[chunk], return_inverse=True)
            batch = UserBatch.from_stored(users, histories)
            prediction = self.predict_criteria(batch, user_indices, validation_rows.item[chunk])
            ratings.append(self.aggregate(prediction).overall)
        return np.abs(np.concatenate(ratings) - validation_rows.values[:, 0])

    def aggregate_known_criteria(
        self, users: UserBatch, user_indices: Array, items: Array, criteria: Array
    ) -> tuple[Array, Estimate]:
        """Predict the overall rating from known criteria.

        Args:
            users, user_indices, items: as in `predict_criteria`.
            criteria: (P, C) ratings, NaN where unknown. Each pair has at least one.

        Returns:
            The (P, C) criteria with the unknown ones predicted, and the overall rating.
        """
        raise NotImplementedError

    def compute_user_criteria_weights(self, user: UserBatch | None) -> CriteriaWeights:
        """Return the criteria weights of `user`, a batch of one, or of the population for None."""
        raise NotImplementedError

    def compute_item_criteria_weights(self, item: int) -> Array:
        """Return (C,) the mean criteria weights in the reviews of `item`."""
        raise NotImplementedError


class NoRatings(Model[Parameters]):
    """The null model of a bundle without ratings. It predicts NaN, and equal satisfaction with every item."""

    name = "none"

    def predict_criteria(
        self, users: UserBatch, user_indices: Array, items: Array
    ) -> CriteriaPrediction[None]:
        """See `Model.predict_criteria`."""
        return CriteriaPrediction(np.empty((len(items), 0)), None)

    def aggregate(self, prediction: CriteriaPrediction) -> Estimate:
        """See `Model.aggregate`."""
        return Estimate(np.full(len(prediction.criteria), np.nan))

    def predict_satisfaction(self, estimate: Estimate) -> Array:
        """See `Model.predict_satisfaction`."""
        return np.ones(len(estimate.overall))

    def predict_dislikes(self, estimate: Estimate) -> Array:
        """See `Model.predict_dislikes`."""
        return np.zeros(len(estimate.overall), bool)
