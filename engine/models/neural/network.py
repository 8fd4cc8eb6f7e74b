"""The base class of rating models that are trained by stochastic gradient descent."""

from functools import cached_property
from typing import Any

import numpy as np

from engine.core.arrays import Array, take_rows
from engine.core.parameters import ITEM_PREFIX, USER_PREFIX, Parameters
from engine.data.user_batches import UserBatch
from engine.models.base import CriteriaPrediction, Model
from engine.training.base import TrainContext, Trainer
from engine.training.differentiable import Differentiable, RowBatch, TorchTensor

_NO_ROWS = np.empty(0, np.int64)


class Network[P: Parameters](Differentiable[P], Model[P]):
    """A subclass implements `create_initial_parameters`, `forward` and `compute_loss`.

    An unknown user or item has rows of zeros, so the other parameters give the cold-start prediction.
    """

    @classmethod
    def create_trainer(cls, settings: Any, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`."""
        from engine.training.sgd import create_sgd_trainer  # it imports torch, which inference does not need

        return create_sgd_trainer(cls, settings, context)

    def forward(self, parameters: Any, user_indices: Any, item_indices: Any) -> Any:
        """Predict P pairs, on torch tensors in training and on NumPy arrays in serving.

        Args:
            parameters: an instance of `parameters_type`.
            user_indices, item_indices: (P,) indices into its tables.

        Returns:
            (P, 1) z-scores of the overall rating, unless the subclass overrides `aggregate`.
        """
        raise NotImplementedError

    def compute_device_errors(self, parameters: Any, targets: RowBatch, histories: RowBatch) -> TorchTensor:
        """See `Differentiable.compute_device_errors`."""
        scale = self.shape.scales[0]
        predicted = self._predict_on_device(parameters, targets, histories).clip(scale.low, scale.high)
        return (predicted - self._to_overall_ratings(targets.z_scores)).abs()

    def _predict_on_device(self, parameters: Any, targets: RowBatch, histories: RowBatch) -> TorchTensor:
        """Return the (B,) overall ratings that serving predicts, before they are clipped to the scale."""
        return self._to_overall_ratings(self.forward(parameters, targets.user_indices, targets.item_indices))

    def _to_overall_ratings(self, z_scores: TorchTensor) -> TorchTensor:
        """Return the (B,) ratings for the first column of the (B, R) `z_scores`."""
        return z_scores[:, 0] * self.shape.rating_stds[0] + self.shape.rating_means[0]

    def compute_user_profiles(self, users: UserBatch) -> Any:
        """Return (U,) the index of each of `users` in the per-user arrays."""
        return users.row

    def predict_pairs(self, profiles: Any, user_indices: Array, items: Array) -> CriteriaPrediction:
        """See `Model.predict_pairs`."""
        unique_users, user_indices = np.unique(profiles[user_indices], return_inverse=True)
        unique_items, item_indices = np.unique(items, return_inverse=True)
        z_scores = self.forward(
            self.gather_parameters(unique_items, unique_users), user_indices, item_indices
        )
        return CriteriaPrediction(np.empty((len(items), 0)), z_scores)

    def gather_parameters(self, items: Array, users: Array = _NO_ROWS) -> P:
        """Return float64 parameters whose tables hold only the rows `items` and `users`; -1 gives zeros.

        In double precision, a batch gives the same predictions as single calls.
        """
        tables = {
            key: take_rows(array, users if key.startswith(USER_PREFIX) else items).astype(np.float64)
            for key, array in self._tables.items()
        }
        return self.dense_parameters.replace_arrays(tables)

    @cached_property
    def dense_parameters(self) -> P:
        """The parameters, with all but the tables converted to float64."""
        return self.parameters.replace_arrays(
            {
                key: array.astype(np.float64)
                for key, array in self.stored_arrays.items()
                if key not in self._tables
            }
        )

    @cached_property
    def _tables(self) -> dict[str, Array]:
        return {
            key: array
            for key, array in self.stored_arrays.items()
            if key.startswith((USER_PREFIX, ITEM_PREFIX))
        }
