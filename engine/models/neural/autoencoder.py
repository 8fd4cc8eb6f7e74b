"""Travelix's autoencoder, which compresses a user's overall ratings into a code.

A rating is predicted as the mean over the item's reviewers, weighted by 1 plus the cosine of their code and
the user's. Both sums of that mean are linear in the user's normalised code, so each item stores two vectors,
and prediction needs no other user's reviews.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from engine.core.arrays import Array, split_range, take_rows
from engine.core.parameters import Parameters, stored_array, stored_group, stored_sequence
from engine.data.interactions import Histories
from engine.data.user_batches import UserBatch
from engine.models.base import CriteriaPrediction
from engine.models.baselines.bias import compute_shrunk_means, fit_user_biases
from engine.models.neural.layers import (
    EmbeddingTable,
    InitializationStream,
    Linear,
    apply_relu,
    create_layers,
    select_rows,
    sum_rows_by_group,
)
from engine.models.neural.network import Network
from engine.ops.sums import sum_by_group
from engine.training.base import TrainContext, create_log_range
from engine.training.differentiable import SGDSettings, TorchTensor, TrainingBatch

_WIDTHS = (64, 32, 16, 32, 64)
_ENCODER_LAYER_COUNT = 2  # the hidden layers up to the code
_PSEUDO_COUNT = 4.0
_USER_CHUNK_SIZE = 2048


class AutoencoderSettings(SGDSettings):
    """The hyperparameters of `autoencoder`."""

    epochs: int = Field(200, ge=1)
    patience: int = Field(5, ge=1)
    batch_size: int = Field(32, ge=1, description="Users per step, over all workers")
    decay: float = Field(0.97, gt=0, le=1)
    dropout: float = Field(0.2, ge=0, lt=1, description="Dropout probability before each hidden layer")


class AutoencoderTable[T: (Array, TorchTensor)](EmbeddingTable[T]):
    """Each item's part of the input and the output layer."""

    @property
    def input_weights(self) -> T:
        """(I, 64)"""
        return self.embeddings[:, : _WIDTHS[0]]

    @property
    def output_weights(self) -> T:
        """(I, 64)"""
        return self.embeddings[:, _WIDTHS[0] : -1]

    @property
    def output_biases(self) -> T:
        """(I,)"""
        return self.embeddings[:, -1]


@dataclass(frozen=True)
class ReviewerStatistics(Parameters):
    """What prediction needs of each item's reviewers. Ratings are z-scores.

    Attributes:
        mean_code: (16,) over all users.
        item_biases: (I, 1) each item's shrunk mean rating.
        rating_sums: (I, 17) the sum of the reviewers' similarity vectors, each times the reviewer's rating
            less their bias.
        weight_sums: (I, 17) the plain sum of those vectors.
    """

    mean_code: Array = stored_array("centre")
    item_biases: Array = stored_array("item.mean")
    rating_sums: Array = stored_array("item.liked")
    weight_sums: Array = stored_array("item.weight")


@dataclass(frozen=True)
class AutoencoderParameters[T: (Array, TorchTensor)](Parameters):
    """The parameters of `autoencoder`.

    Attributes:
        items: (I, 129) embeddings.
        input_bias: (64,).
        hidden_layers: between the sizes 64, 32, 16, 32 and 64.
        reviewers: None during training.
    """

    items: AutoencoderTable[T] = stored_group(AutoencoderTable, "item.{}")
    input_bias: T = stored_array("bias")
    hidden_layers: tuple[Linear[T], ...] = stored_sequence(Linear, "hidden.{}")
    reviewers: ReviewerStatistics | None = stored_group(ReviewerStatistics, optional=True)


class _UserProfiles(NamedTuple):
    similarity_vectors: Array  # (U, 17)
    biases: Array  # (U, 1)


class Autoencoder(Network[AutoencoderParameters[Array]]):
    """Reconstructs a user's ratings, scaled to [0, 1], with a binary cross-entropy loss."""

    name = "autoencoder"
    Settings = AutoencoderSettings
    parameters_type = AutoencoderParameters
    search_space: ClassVar = {
        "learning_rate": create_log_range(3e-4, 1e-2),
        "dropout": {"low": 0, "high": 0.5},
    }
    has_fold_in = True
    batches_by_user = True

    @classmethod
    def create_initial_parameters(
        cls, settings: AutoencoderSettings, context: TrainContext
    ) -> AutoencoderParameters[Array]:
        """See `Differentiable.create_initial_parameters`."""
        return AutoencoderParameters(
            items=AutoencoderTable.create_for_items(context, _WIDTHS[0] + _WIDTHS[-1] + 1, std=0.05),
            input_bias=np.zeros(_WIDTHS[0], np.float32),
            hidden_layers=create_layers(_WIDTHS, context.create_shared_rng(InitializationStream.LAYERS)),
        )

    def compute_loss(
        self, parameters: AutoencoderParameters[TorchTensor], batch: TrainingBatch
    ) -> TorchTensor:
        """See `Differentiable.compute_loss`."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        targets = self._scale_to_unit_interval(self._to_overall_ratings(batch.z_scores))
        inputs = targets * batch.known_user_mask
        hidden = _apply_input_layer(
            parameters, batch.user_indices, batch.item_indices, inputs, batch.user_count
        )
        keep_probability = 1 - self.settings.dropout
        for layer in parameters.hidden_layers:
            mask = hidden.new_empty(hidden.shape).bernoulli_(keep_probability, generator=batch.generator)
            hidden = apply_relu(layer(hidden * mask / keep_probability))
        items = parameters.items.select_rows(batch.item_indices)
        logits = (select_rows(hidden, batch.user_indices) * items.output_weights).sum(1) + items.output_biases
        return binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    def compute_derived_parameters(self, context: TrainContext) -> AutoencoderParameters[Array]:
        """See `Trainable.compute_derived_parameters`."""
        histories, item_count, communicator = (
            context.rows.to_visitor_histories()[0],
            self.shape.item_count,
            context.communicator,
        )
        z_scores = self.shape.standardise(histories.values[:, :1])
        item_biases = compute_shrunk_means(histories.item, z_scores, item_count, _PSEUDO_COUNT, communicator)
        residuals = (
            z_scores
            - fit_user_biases(histories, item_biases, self.shape, _PSEUDO_COUNT)[histories.user_index]
        )
        codes = self._encode(histories)
        mean_code = communicator.sum(codes.sum(0)) / communicator.sum(len(codes))
        vectors = _compute_similarity_vectors(codes, mean_code).astype(np.float32)[histories.user_index]
        rating_sums = communicator.sum(sum_by_group(histories.item, vectors * residuals, item_count))
        weight_sums = communicator.sum(sum_by_group(histories.item, vectors, item_count))
        statistics = (
            array.astype(np.float32) for array in (mean_code, item_biases, rating_sums, weight_sums)
        )
        return replace(self.parameters, reviewers=ReviewerStatistics(*statistics))

    def compute_user_profiles(self, users: UserBatch) -> _UserProfiles:
        """See `Model.compute_user_profiles`."""
        vectors = _compute_similarity_vectors(self._encode(users.history), self._reviewers.mean_code)
        vectors[users.history.lengths == 0, 1:] = 0  # a cold-start user weights all reviewers equally
        biases = fit_user_biases(users.history, self._reviewers.item_biases, self.shape, _PSEUDO_COUNT)
        return _UserProfiles(vectors, biases)

    def predict_pairs(
        self, profiles: _UserProfiles, user_indices: Array, items: Array
    ) -> CriteriaPrediction[Array]:
        """See `Model.predict_pairs`."""
        vectors = profiles.similarity_vectors[user_indices]
        rating_sums = (take_rows(self._reviewers.rating_sums, items) * vectors).sum(1, keepdims=True)
        weight_sums = (take_rows(self._reviewers.weight_sums, items) * vectors).sum(1, keepdims=True)
        z_scores = profiles.biases[user_indices] + rating_sums / (weight_sums + _PSEUDO_COUNT)
        return CriteriaPrediction(np.empty((len(items), 0)), z_scores)

    @property
    def _reviewers(self) -> ReviewerStatistics:
        assert self.parameters.reviewers is not None, "compute_derived_parameters must be called first"
        return self.parameters.reviewers

    def _scale_to_unit_interval[T: (Array, TorchTensor)](self, ratings: T) -> T:
        scale = self.shape.scales[0]
        return ((ratings - scale.low) / ((scale.high - scale.low) or 1)).clip(0, 1)

    def _encode(self, histories: Histories) -> Array:
        """Return the (U, 16) codes of `histories`."""
        codes = []
        for chunk in split_range(len(histories), _USER_CHUNK_SIZE):
            batch = histories.slice_users(chunk.start, chunk.stop)
            items, item_indices = np.unique(batch.item, return_inverse=True)
            parameters, inputs = (
                self.gather_parameters(items),
                self._scale_to_unit_interval(batch.values[:, 0]),
            )
            hidden = _apply_input_layer(parameters, batch.user_index, item_indices, inputs, len(batch))
            for layer in parameters.hidden_layers[:_ENCODER_LAYER_COUNT]:
                hidden = apply_relu(layer(hidden))
            codes.append(hidden)
        return np.concatenate(codes)


def _apply_input_layer[T: (Array, TorchTensor)](
    parameters: AutoencoderParameters[T], user_indices: T, item_indices: T, inputs: T, user_count: int
) -> T:
    """Return the (`user_count`, 64) activations for a sparse matrix with the (N,) entries `inputs`."""
    terms = parameters.items.select_rows(item_indices).input_weights * inputs[:, None]
    return apply_relu(sum_rows_by_group(user_indices, terms, user_count) + parameters.input_bias)


def _compute_similarity_vectors(codes: Array, mean_code: Array) -> Array:
    """Return (U, 17) vectors whose dot products are 1 plus the cosine of the centred (U, 16) `codes`."""
    centred = codes - mean_code
    return np.column_stack(
        [np.ones(len(codes)), centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)]
    )
