"""Regularised user and item biases of every rating column, fitted by alternating least squares."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from engine.core.arrays import Array, take_rows
from engine.core.communicator import Communicator
from engine.core.parameters import Parameters, stored_array
from engine.data.interactions import Histories
from engine.data.statistics import DatasetStatistics
from engine.data.user_batches import UserBatch
from engine.models.base import CriteriaPrediction, Model
from engine.ops.sums import sum_by_group
from engine.training.base import Settings, TrainContext, Trainer, create_log_range
from engine.training.closed_form import ClosedFormTrainer


class BiasSettings(Settings):
    """The hyperparameters of `bias`."""

    epochs: int = Field(8, ge=1)
    user_shrink: float = Field(5, gt=0, description="L2 penalty on user biases, as a pseudo-count")
    item_shrink: float = Field(5, gt=0, description="L2 penalty on item biases, as a pseudo-count")


@dataclass(frozen=True)
class BiasParameters(Parameters):
    """The parameters of `bias`, as z-scores of the R rating columns: overall, then each criterion.

    Attributes:
        user_biases: (U, R) float32.
        item_biases: (I, R) float32.
    """

    user_biases: Array = stored_array("user.bias")
    item_biases: Array = stored_array("item.bias")


class Bias(Model[BiasParameters]):
    """Predicts each rating column as its mean plus the user's and the item's bias."""

    name = "bias"
    Settings = BiasSettings
    parameters_type = BiasParameters
    search_space: ClassVar = {
        "user_shrink": create_log_range(0.5, 50),
        "item_shrink": create_log_range(0.5, 50),
    }
    has_criteria = True
    has_fold_in = True

    @classmethod
    def create_trainer(cls, settings: BiasSettings, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`."""
        rows, shape = context.rows, context.shape
        z_scores, histories = shape.standardise(rows.values), rows.to_histories()

        def update(previous: BiasParameters | None) -> BiasParameters:
            residuals = (
                z_scores if previous is None else z_scores - take_rows(previous.user_biases, rows.user)
            )
            # Every worker has reviews of an item, but only one has those of a user.
            item_biases = compute_shrunk_means(
                rows.item, residuals, shape.item_count, settings.item_shrink, context.communicator
            )
            return BiasParameters(
                fit_user_biases(histories, item_biases, shape, settings.user_shrink), item_biases
            )

        def finalize(parameters: BiasParameters) -> BiasParameters:
            return cls(settings, shape, parameters).compute_derived_parameters(context)

        return ClosedFormTrainer(BiasParameters, update, finalize)

    def fold_in_users(self, users: UserBatch) -> BiasParameters:
        """See `Trainable.fold_in_users`."""
        biases = fit_user_biases(
            users.history, self.parameters.item_biases, self.shape, self.settings.user_shrink
        )
        return replace(self.parameters, user_biases=biases)

    def compute_user_profiles(self, users: UserBatch) -> Any:
        """Return the (U, R) biases of `users`, refitted for those whose history has changed."""
        trained_biases = take_rows(self.parameters.user_biases, users.row)
        if not users.is_changed.any():
            return trained_biases
        return np.where(users.is_changed[:, None], self.fold_in_users(users).user_biases, trained_biases)

    def predict_pairs(self, profiles: Any, user_indices: Array, items: Array) -> CriteriaPrediction[Array]:
        """See `Model.predict_pairs`."""
        z_scores = profiles[user_indices] + take_rows(self.parameters.item_biases, items)
        overall_z_scores, criteria_z_scores = z_scores[:, :1], z_scores[:, 1:]
        return CriteriaPrediction(
            self.shape.unstandardise(criteria_z_scores, first_column=1), overall_z_scores
        )


def fit_user_biases(
    histories: Histories, item_biases: Array, shape: DatasetStatistics, pseudo_count: float
) -> Array:
    """Fit the user biases for fixed item biases.

    Args:
        histories: the reviews of U users.
        item_biases: (I, K) z-scores of the first K rating columns.
        shape: standardises the ratings.
        pseudo_count: the L2 penalty.

    Returns:
        (U, K) float32 z-scores.
    """
    residuals = shape.standardise(histories.values[:, : item_biases.shape[1]]) - item_biases[histories.item]
    return compute_shrunk_means(histories.user_index, residuals, len(histories), pseudo_count)


def compute_shrunk_means(
    groups: Array,
    values: Array,
    group_count: int,
    pseudo_count: float,
    communicator: Communicator | None = None,
) -> Array:
    """Compute each group's mean, shrunk towards 0.

    Args:
        groups: (N,) indices below `group_count`.
        values: (N, K), in which NaN is ignored.
        group_count: the number of groups.
        pseudo_count: the number of zeros added to each group.
        communicator: if passed, the means are over the rows of all workers.

    Returns:
        (`group_count`, K) float32.
    """
    is_present = np.isfinite(values)
    statistics = np.stack(
        [
            sum_by_group(groups, np.where(is_present, values, 0), group_count),
            sum_by_group(groups, is_present, group_count),
        ]
    )
    sums, counts = communicator.sum(statistics) if communicator else statistics
    return (sums / (counts + pseudo_count)).astype(np.float32)
