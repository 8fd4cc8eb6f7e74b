"""Multi-criteria item-based nearest neighbours, on the residuals of the `bias` model.

The similarity of two items is the cosine of their residuals, over all users and rating columns together.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from engine.core.arrays import Array, take_rows
from engine.core.parameters import stored_array
from engine.data.interactions import Histories
from engine.data.user_batches import UserBatch
from engine.models.base import CriteriaPrediction
from engine.models.baselines.bias import Bias, BiasParameters, BiasSettings
from engine.ops.sums import sum_by_group
from engine.ops.top_k import find_nearest_neighbours
from engine.training.base import TrainContext, create_log_range
from engine.training.matrices import MatrixStream, subsample_long_histories

_NORM_PSEUDO_COUNT = 5  # reviews added to each item's norm, which shrinks a rare item's similarities


class ItemKnnSettings(BiasSettings):
    """The hyperparameters of `item-knn`."""

    neighbours: int = Field(100, ge=1, description="Number of neighbours stored for each item")
    damping: float = Field(
        0.5, gt=0, description="Added to the sum of similarities, to shrink towards the biases"
    )


@dataclass(frozen=True)
class ItemKnnParameters(BiasParameters):
    """The biases, and each item's K nearest neighbours.

    Attributes:
        neighbours: (I, K) item indices.
        similarities: (I, K) their shrunk cosines.
    """

    neighbours: Array = stored_array("item.neighbour")
    similarities: Array = stored_array("item.similarity")


class _UserProfiles(NamedTuple):
    """U users with N reviews. The last review is a sentinel that bounds the binary search."""

    biases: Array  # (U, R)
    review_keys: Array  # (N + 1,) ascending: user index * item count + item
    residuals: Array  # (N + 1, R)


class ItemKnn(Bias):
    """Adds to the biases a similarity-weighted mean of the user's residuals on the item's neighbours."""

    name = "item-knn"
    Settings = ItemKnnSettings
    parameters_type = ItemKnnParameters
    parameters: ItemKnnParameters
    search_space: ClassVar = Bias.search_space | {
        "neighbours": create_log_range(20, 400),
        "damping": create_log_range(0.05, 5),
    }

    def compute_derived_parameters(self, context: TrainContext) -> ItemKnnParameters:
        """See `Trainable.compute_derived_parameters`. It reads only the fields of `BiasParameters`."""
        from scipy import sparse

        histories, item_count = context.rows.to_histories(), context.shape.item_count
        sample = subsample_long_histories(histories, context)
        residuals = self._compute_residuals(histories, self.parameters.user_biases)[sample]
        residuals, items = np.nan_to_num(residuals).astype(np.float32), histories.item[sample]
        column_count = residuals.shape[1]
        # The matrix has one row for each pair of a user and a rating column.
        matrix_rows = (histories.user_index[sample, None] * column_count + np.arange(column_count)).ravel()
        matrix = sparse.csr_array(
            (residuals.ravel(), (matrix_rows, items.repeat(column_count))),
            (len(histories) * column_count, item_count),
        )
        squared_norms = context.communicator.sum(np.bincount(items, (residuals**2).sum(1), item_count))
        norms = np.sqrt(squared_norms + _NORM_PSEUDO_COUNT * column_count)
        rng = context.create_worker_rng(MatrixStream.USER_SAMPLE)
        neighbours, similarities = find_nearest_neighbours(
            matrix, self.settings.neighbours, 1 / norms, rng, context.communicator
        )
        return ItemKnnParameters(
            self.parameters.user_biases, self.parameters.item_biases, neighbours, similarities
        )

    def _compute_residuals(self, histories: Histories, user_biases: Array) -> Array:
        z_scores = self.shape.standardise(histories.values)
        return z_scores - user_biases[histories.user_index] - self.parameters.item_biases[histories.item]

    def compute_user_profiles(self, users: UserBatch) -> _UserProfiles:
        """See `Model.compute_user_profiles`."""
        biases, histories = super().compute_user_profiles(users), users.history
        keys = np.append(
            histories.user_index * self.shape.item_count + histories.item, np.iinfo(np.int64).max
        )
        return _UserProfiles(
            biases, keys, np.pad(self._compute_residuals(histories, biases), ((0, 1), (0, 0)))
        )

    def predict_pairs(
        self, profiles: _UserProfiles, user_indices: Array, items: Array
    ) -> CriteriaPrediction[Array]:
        """See `Model.predict_pairs`."""
        neighbour_keys = user_indices[:, None] * self.shape.item_count + take_rows(
            self.parameters.neighbours, items
        )
        review_indices = np.searchsorted(profiles.review_keys, neighbour_keys)
        pairs, neighbour_ranks = np.nonzero(profiles.review_keys[review_indices] == neighbour_keys)
        residuals = profiles.residuals[review_indices[pairs, neighbour_ranks]]
        weights = take_rows(self.parameters.similarities, items)[pairs, neighbour_ranks, None] * np.isfinite(
            residuals
        )
        weighted_sums = sum_by_group(pairs, weights * np.nan_to_num(residuals), len(items))
        corrections = weighted_sums / (sum_by_group(pairs, weights, len(items)) + self.settings.damping)
        return super().predict_pairs(
            profiles.biases[user_indices] + corrections, np.arange(len(items)), items
        )
