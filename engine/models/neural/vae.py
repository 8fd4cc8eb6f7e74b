"""A variational autoencoder over a user's multi-criteria ratings.

After Fraihat and others, "Variational Autoencoders-Based Algorithm for Multi-Criteria Recommendation
Systems", Algorithms 17(12):561, 2024; the layers are our own. The encoder sums one message per review, so
its input is sparse and it accepts any history. In training, each review is reconstructed from a sample that
encodes the user's other reviews, which prevents the decoder from copying it.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import softmax

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group, stored_sequence
from engine.data.user_batches import UserBatch
from engine.models.base import CriteriaPrediction, Estimate
from engine.models.levels import compute_level_statistics, count_levels
from engine.models.neural.layers import (
    EmbeddingTable,
    InitializationStream,
    Linear,
    apply_layers,
    concatenate_columns,
    create_layers,
    select_rows,
    sum_rows_by_group,
)
from engine.models.neural.network import Network
from engine.training.base import TrainContext, create_log_range
from engine.training.differentiable import RowBatch, SGDSettings, TorchTensor, TrainingBatch

_NEGATIVE_SLOPE = 0.2
_ITEM_BIAS_PSEUDO_COUNT = 5.0
_MESSAGE_PSEUDO_COUNT = 2.0  # shrinks the mean of a user's messages towards 0
_FACTOR_NOISE_STD, _BIAS_NOISE_STD = 0.3, 0.7


class VaeSettings(SGDSettings):
    """The hyperparameters of `vae`."""

    batch_size: int = Field(48, ge=1, description="Users per step, over all workers")
    learning_rate: float = Field(0.01, gt=0)
    decay: float = Field(0.65, gt=0, le=1)
    hide: float = Field(0.02, ge=0, lt=1)
    latent: int = Field(6, ge=1, description="Size of a user's latent code")
    width: int = Field(32, ge=1, description="Size of the hidden layers")
    beta: float = Field(0.002, ge=0, description="Weight of the KL divergence, per review")
    item_shrink: float = Field(80, ge=0, description="L2 penalty on each item's factors")


@dataclass(frozen=True)
class VaeParameters[T: (Array, TorchTensor)](Parameters):
    """The parameters of `vae`, for codes of size D, hidden layers of size H, R rating columns and L levels.

    Attributes:
        items: (I, D + R) embeddings, whose blocks `split_item_columns` names.
        message_layers: from a review's 3 R features to H.
        encoder: from a user's mean message, of size M = H + 2 D + 1, to the code's mean and log std.
        decoder: from the code to the user's bias in each rating column.
        level_layers: from R + D + 1 decoded features to the logit of each level of the overall rating.
        levels: (2, L) each level's mean rating and frequency. It is not trained.
    """

    items: EmbeddingTable[T] = stored_group(EmbeddingTable, "item.{}")
    message_layers: tuple[Linear[T], ...] = stored_sequence(Linear, "message.{}")
    encoder: Linear[T] = stored_group(Linear, "encoder.0.{}")
    decoder: Linear[T] = stored_group(Linear, "decoder.0.{}")
    level_layers: tuple[Linear[T], ...] = stored_sequence(Linear, "levels.{}")
    levels: T = stored_array("fixed.levels")

    @property
    def code_size(self) -> int:
        """D."""
        return len(self.decoder.weight)

    @property
    def level_ratings(self) -> T:
        """(L,) the mean rating of each level."""
        return self.levels[0]

    def split_item_columns(self, embeddings: T) -> tuple[T, T]:
        """Return the (N, D) factors and the (N, R) biases in the (N, D + R) item `embeddings`."""
        return embeddings[:, : self.code_size], embeddings[:, self.code_size :]


class Vae(Network[VaeParameters[Array]]):
    """Encodes a history into a code, and decodes each rating column and the overall rating's distribution."""

    name = "vae"
    Settings = VaeSettings
    parameters_type = VaeParameters
    search_space: ClassVar = {
        "learning_rate": create_log_range(2e-3, 2e-2),
        "decay": {"low": 0.5, "high": 1},
        "latent": [4, 6, 8, 12],
        "beta": create_log_range(1e-4, 0.03),
        "item_shrink": create_log_range(10, 200),
    }
    has_criteria = True
    has_distributions = True
    has_fold_in = True
    batches_by_user = True
    has_device_validation = True

    @classmethod
    def create_initial_parameters(cls, settings: VaeSettings, context: TrainContext) -> VaeParameters[Array]:
        """See `Differentiable.create_initial_parameters`."""
        code_size, width, scales = settings.latent, settings.width, context.shape.scales
        rng = context.create_shared_rng(InitializationStream.LAYERS)
        return VaeParameters(
            items=EmbeddingTable.create_for_items(context, code_size + len(scales), std=0.01),
            message_layers=create_layers([3 * len(scales), width, width], rng),
            encoder=create_layers([width + 2 * code_size + 1, 2 * code_size], rng)[0],
            decoder=create_layers([code_size, len(scales)], rng)[0],
            level_layers=create_layers([len(scales) + code_size + 1, width, count_levels(scales[0])], rng),
            levels=compute_level_statistics(context),
        )

    def compute_loss(self, parameters: VaeParameters[TorchTensor], batch: TrainingBatch) -> TorchTensor:
        """See `Differentiable.compute_loss`."""
        noisy_parameters = _add_item_noise(parameters, batch)
        messages = _compute_messages(noisy_parameters, batch.item_indices, batch.z_scores, batch.rated_mask)
        messages = messages * batch.known_user_mask[:, None]
        user_sums = sum_rows_by_group(batch.user_indices, messages, batch.user_count)
        means, log_stds = _encode(parameters, select_rows(user_sums, batch.user_indices) - messages)
        stds = log_stds.exp()
        codes = means + stds * means.new_empty(means.shape).normal_(generator=batch.generator)
        z_scores, level_inputs = _decode(noisy_parameters, codes, batch.item_indices)

        squared_errors = (z_scores - batch.z_scores).square() * batch.rated_mask
        levels = (
            (self._to_overall_ratings(batch.z_scores)[:, None] - parameters.level_ratings).abs().argmin(1)
        )
        log_likelihoods = (
            _compute_level_logits(parameters, level_inputs).log_softmax(1).gather(1, levels[:, None])
        )
        kl_divergences = 0.5 * (means.square() + stds.square() - 1) - log_stds
        # Each item's penalty is divided among its reviews.
        squares = parameters.items.embeddings.square() / parameters.items.counts.clip(min=1)
        factor_squares, bias_squares = parameters.split_item_columns(select_rows(squares, batch.item_indices))
        return (
            squared_errors.mean(1).sum()
            - log_likelihoods.sum()
            + self.settings.beta * kl_divergences.sum()
            + self.settings.item_shrink * factor_squares.sum()
            + _ITEM_BIAS_PSEUDO_COUNT * bias_squares.mean(1).sum()
        )

    def _predict_on_device(
        self, parameters: VaeParameters[TorchTensor], targets: RowBatch, histories: RowBatch
    ) -> TorchTensor:
        messages = _compute_messages(
            parameters, histories.item_indices, histories.z_scores, histories.rated_mask
        )
        codes, _ = _encode(
            parameters, sum_rows_by_group(histories.user_indices, messages, histories.user_count)
        )
        _, level_inputs = _decode(parameters, select_rows(codes, targets.user_indices), targets.item_indices)
        return _compute_level_logits(parameters, level_inputs).softmax(1) @ parameters.level_ratings

    def compute_user_profiles(self, users: UserBatch) -> Array:
        """Return (U, D) the mean code of each of `users`."""
        items, item_indices = np.unique(users.history.item, return_inverse=True)
        z_scores, parameters = self.shape.standardise(users.history.values), self.gather_parameters(items)
        messages = _compute_messages(parameters, item_indices, np.nan_to_num(z_scores), np.isfinite(z_scores))
        return _encode(parameters, sum_rows_by_group(users.history.user_index, messages, len(users)))[0]

    def predict_pairs(self, profiles: Array, user_indices: Array, items: Array) -> CriteriaPrediction[Array]:
        """See `Model.predict_pairs`. `aggregate` gets the inputs of the level layers."""
        z_scores, level_inputs = _decode(
            self.gather_parameters(items), profiles[user_indices], np.arange(len(items))
        )
        return CriteriaPrediction(self.shape.unstandardise(z_scores[:, 1:], first_column=1), level_inputs)

    def aggregate(self, prediction: CriteriaPrediction[Array]) -> Estimate:
        """See `Model.aggregate`."""
        probabilities = softmax(
            _compute_level_logits(self.dense_parameters, prediction.aggregation_inputs), axis=1
        )
        return Estimate.from_distributions(self.shape.scales[0], self.parameters.level_ratings, probabilities)


def _compute_messages[T: (Array, TorchTensor)](
    parameters: VaeParameters[T], item_indices: T, z_scores: T, rated_mask: T
) -> T:
    """Return the (N, M) encoder inputs of N reviews. The last column is 1, so its sum counts the reviews."""
    factors, biases = parameters.split_item_columns(select_rows(parameters.items.embeddings, item_indices))
    residuals = (z_scores - biases) * rated_mask
    features = concatenate_columns(z_scores, residuals, rated_mask)
    hidden = apply_layers(parameters.message_layers, features, _NEGATIVE_SLOPE)
    # The factors are small, so they are scaled up: once as explicit and once as implicit feedback.
    return concatenate_columns(
        hidden, 3 * factors * residuals.mean(1)[:, None], 20 * factors, rated_mask[:, :1]
    )


def _encode[T: (Array, TorchTensor)](parameters: VaeParameters[T], message_sums: T) -> tuple[T, T]:
    """Return the (U, D) mean and log standard deviation of the codes for the (U, M) `message_sums`."""
    review_counts = message_sums[:, -1:]
    outputs = parameters.encoder(message_sums / (review_counts + _MESSAGE_PSEUDO_COUNT))
    return outputs[:, : parameters.code_size], outputs[:, parameters.code_size :].clip(-6, 4) - 2


def _decode[T: (Array, TorchTensor)](parameters: VaeParameters[T], codes: T, item_indices: T) -> tuple[T, T]:
    """Return the (P, R) z-scores of P pairs, and the (P, R + D + 1) inputs of the level layers."""
    factors, biases = parameters.split_item_columns(select_rows(parameters.items.embeddings, item_indices))
    affinities = (codes * factors).sum(1)[:, None]
    z_scores = parameters.decoder(codes) + biases + affinities
    return z_scores, concatenate_columns(z_scores, codes, affinities)


def _compute_level_logits[T: (Array, TorchTensor)](parameters: VaeParameters[T], level_inputs: T) -> T:
    return apply_layers(parameters.level_layers, level_inputs, _NEGATIVE_SLOPE)


def _add_item_noise(
    parameters: VaeParameters[TorchTensor], batch: TrainingBatch
) -> VaeParameters[TorchTensor]:
    """Perturb the item embeddings, the more the fewer reviews an item has.

    An embedding is fitted to the reviews that it reconstructs, so without noise the decoder overfits to it.
    """
    items = parameters.items
    # One noise column is shared by all of an item's biases.
    noise = items.embeddings.new_empty((len(items.embeddings), parameters.code_size + 1))
    noise = noise.normal_(generator=batch.generator) / (items.counts + _ITEM_BIAS_PSEUDO_COUNT).sqrt()
    factors, biases = parameters.split_item_columns(items.embeddings)
    factor_noise, bias_noise = parameters.split_item_columns(noise)
    embeddings = concatenate_columns(
        factors + _FACTOR_NOISE_STD * factor_noise, biases + _BIAS_NOISE_STD * bias_noise
    )
    return replace(parameters, items=items.replace_embeddings(embeddings))
