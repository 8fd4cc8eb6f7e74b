"""One version of a bundle, in memory."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array
from engine.data.column_names import normalize_name
from engine.data.features import FeatureEncoder
from engine.data.feedback import FeedbackRules
from engine.data.forgotten import ForgottenUsers
from engine.data.interactions import Histories
from engine.data.schema import Schema
from engine.data.user_batches import UserBatch
from engine.data.vocabulary import Vocabulary
from engine.models.base import Model, NoRatings
from engine.retrieval.base import Retriever
from engine.training.base import Trainable


@dataclass(frozen=True)
class Bundle:
    """A retriever and an optional rating model, for U users, I items and C criteria.

    Attributes:
        catalogue: the item table, with I rows or no columns.
        item_features: encodes the catalogue for the retriever and the model.
        history: the interactions of the U users.
        anonymous: sorted uint64 fingerprints of the anonymous rows, so that none counts twice.
        model: `NoRatings` if there is no rating model.
        typical: (I, 1 + C) float32, for a cold-start user: the satisfaction, then the predicted criteria.
        reviews_per_item, events_per_item: (I,) int64, including anonymous rows.
        preferences_per_item: (I,) int64, the number of rows that the retriever learns from.
        rejections_per_item: (I,) float64, the summed absolute weights of each item's negative events.
        file_digests: uint64 digests of the files whose undated events it holds, so that none counts twice.
        dropped: (I,) bool, the items that are never recommended.
        training: statistics of the training run.
        forgotten: the users that the directory which it was loaded from has forgotten.
        version: its name in that directory.
    """

    schema: Schema
    users: Vocabulary
    items: Vocabulary
    catalogue: pa.Table
    item_features: FeatureEncoder
    history: Histories
    anonymous: Array
    retriever: Retriever
    model: Model
    cold_start_ratings: Array
    reviews_per_item: Array
    events_per_item: Array
    preferences_per_item: Array
    rejections_per_item: Array
    file_digests: Array
    dropped: Array
    training: dict[str, Any]
    forgotten: ForgottenUsers = field(default_factory=ForgottenUsers)
    version: str | None = None

    @cached_property
    def feedback(self) -> FeedbackRules:
        """The signs of its event kinds."""
        return FeedbackRules.from_schema(self.schema)

    @property
    def primary_model(self) -> Trainable:
        """The rating model or, without one, the retriever. Its name is reported as the bundle's model."""
        return self.retriever if isinstance(self.model, NoRatings) else self.model

    @property
    def capabilities(self) -> dict[str, bool]:
        """By name, whether it supports each optional query feature."""
        return {
            "ratings": self.primary_model is self.model,
            "criteria": self.model.has_criteria,
            "distributions": self.model.has_distributions,
            "drivers": self.model.has_drivers,
            "fold_in": self.primary_model.has_fold_in,
        }

    @property
    def name_column(self) -> str | None:
        """The catalogue's column of display names, if any."""
        text_columns = [column.name for column in self.catalogue.schema if pa.types.is_string(column.type)]
        name_columns = (name for name in text_columns if normalize_name(name).endswith(("name", "title")))
        return min(name_columns, key=len, default=None)


def predict_cold_start_ratings(model: Model, history: Histories) -> Array:
    """Return the (I, 1 + C) `Bundle.cold_start_ratings` of a bundle with this `model` and `history`."""
    items = np.arange(model.shape.item_count)
    cold_start_user = UserBatch.from_stored(np.array([-1]), history)
    prediction = model.predict_criteria(cold_start_user, np.zeros_like(items), items)
    satisfaction = model.predict_satisfaction(model.aggregate(prediction))
    return np.column_stack([satisfaction, prediction.criteria]).astype(np.float32)
