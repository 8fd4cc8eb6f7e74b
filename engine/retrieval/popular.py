"""A retriever that ranks items by their number of interactions, the same for every user."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import Field

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array
from engine.data.interactions import InteractionColumns
from engine.data.statistics import DatasetStatistics
from engine.data.user_batches import HistoryChange, UserBatch
from engine.retrieval.base import Retriever, compute_pair_weights
from engine.training.base import Settings, TrainContext, Trainer
from engine.training.closed_form import ClosedFormTrainer

_PSEUDO_COUNT = 0.5  # keeps every item's probability above 0


class PopularSettings(Settings):
    """The hyperparameters of `popular`."""

    liking: float = Field(
        0, ge=0, le=5, description="Weight added to a review per z-score of its overall rating"
    )


@dataclass(frozen=True)
class PopularParameters(Parameters):
    """The parameters of `popular`.

    Attributes:
        item_counts: (I,) the weighted number of users who interacted with each item.
    """

    item_counts: Array = stored_array("item.reviews")


class Popular(Retriever[PopularParameters]):
    """An item's probability is proportional to its smoothed count."""

    name = "popular"
    Settings = PopularSettings
    parameters_type = PopularParameters
    search_space: ClassVar = {"liking": {"low": 0, "high": 3}}

    @classmethod
    def create_trainer(cls, settings: PopularSettings, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`."""
        worker_counts = _count_by_item(context.rows.group_by_pair(), settings, context.shape)
        parameters = PopularParameters(context.communicator.sum(worker_counts))
        return ClosedFormTrainer(PopularParameters, lambda previous: parameters)

    def score_all_items(self, users: UserBatch) -> Array:
        """See `Retriever.score_all_items`."""
        smoothed_counts = self.parameters.item_counts + _PSEUDO_COUNT
        return np.tile(smoothed_counts / smoothed_counts.sum(), (len(users), 1))

    def apply_history_change(self, change: HistoryChange) -> PopularParameters:
        """See `Trainable.apply_history_change`."""
        counts_before = _count_by_item(change.before.group_by_pair(), self.settings, self.shape)
        counts_after = _count_by_item(change.after.group_by_pair(), self.settings, self.shape)
        return PopularParameters((self.parameters.item_counts + (counts_after - counts_before)).clip(min=0))


def _count_by_item(pairs: InteractionColumns, settings: PopularSettings, shape: DatasetStatistics) -> Array:
    """Return the (I,) weighted counts of distinct user-item `pairs`."""
    rating_weights = (1 + settings.liking * shape.standardise_overall(pairs.values)).clip(min=0)
    return np.bincount(pairs.item, rating_weights * compute_pair_weights(pairs), shape.item_count)
