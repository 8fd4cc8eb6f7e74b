"""One network from a user and an item to the overall rating: the baseline of the two-step paper."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field, PositiveInt

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_group, stored_sequence
from engine.models.neural.layers import (
    EmbeddingTable,
    InitializationStream,
    Linear,
    apply_layers,
    apply_relu,
    create_layers,
    select_rows,
)
from engine.models.neural.network import Network
from engine.training.base import TrainContext, ValidationMetric, create_log_range
from engine.training.differentiable import SGDSettings, TorchTensor, TrainingBatch


class DnnSettings(SGDSettings):
    """The hyperparameters of `dnn`."""

    patience: int = Field(4, ge=1)  # the loss of these networks starts on a plateau
    width: int = Field(64, ge=1, description="Size of the user and item embeddings")
    layers: tuple[PositiveInt, ...] = Field(
        (128, 64, 32, 16, 8), min_length=1, description="Hidden layer sizes"
    )
    leak: float = Field(0, ge=0, lt=1, description="Negative slope of the leaky ReLU")
    embedding_spread: float = Field(0.05, gt=0, description="Standard deviation of the initial embeddings")
    layer_spread: float = Field(
        0.05, ge=0, description="Standard deviation of the initial weights; 0 scales it by the input size"
    )


@dataclass(frozen=True)
class PairNetwork[T: (Array, TorchTensor)](Parameters):
    """A multi-layer perceptron over the concatenated embeddings of a user and an item.

    Attributes:
        users, items: (U, D) and (I, D) embeddings.
        layers: from 2 D inputs, the user's first, to K outputs.
    """

    users: EmbeddingTable[T] = stored_group(EmbeddingTable, "user.{}")
    items: EmbeddingTable[T] = stored_group(EmbeddingTable, "item.{}")
    layers: tuple[Linear[T], ...] = stored_sequence(Linear, "pair.{}")

    def __call__(self, user_indices: T, item_indices: T, negative_slope: float) -> T:
        """Return (P, K) outputs for the (P,) indices. The first layer is applied once per user and item."""
        first_layer, width = self.layers[0], self.users.embeddings.shape[1]
        user_terms = self.users.embeddings @ first_layer.weight[:width] + first_layer.bias
        item_terms = self.items.embeddings @ first_layer.weight[width:]
        hidden = select_rows(user_terms, user_indices) + select_rows(item_terms, item_indices)
        return apply_layers(self.layers[1:], apply_relu(hidden, negative_slope), negative_slope)


def create_pair_network(settings: DnnSettings, context: TrainContext, output_size: int) -> PairNetwork[Array]:
    """Return an initial network with `output_size` outputs, for `settings` and the shard in `context`."""
    rng = context.create_shared_rng(InitializationStream.LAYERS)
    return PairNetwork(
        EmbeddingTable.create_for_users(context, settings.width, settings.embedding_spread),
        EmbeddingTable.create_for_items(context, settings.width, settings.embedding_spread),
        create_layers([2 * settings.width, *settings.layers, output_size], rng, settings.layer_spread),
    )


class Dnn(Network[PairNetwork[Array]]):
    """A `PairNetwork` that minimises the absolute error of the overall rating."""

    name = "dnn"
    Settings = DnnSettings
    parameters_type = PairNetwork
    search_space: ClassVar = {
        "learning_rate": create_log_range(3e-4, 5e-3),
        "width": [16, 32, 64],
        "leak": [0, 0.2],
        "hide": {"low": 0, "high": 0.5},
    }
    has_device_validation = True

    @classmethod
    def get_phase_metrics(cls, settings: DnnSettings) -> tuple[ValidationMetric, ...]:
        """See `Trainable.get_phase_metrics`."""
        return ("mae",)

    @classmethod
    def create_initial_parameters(cls, settings: DnnSettings, context: TrainContext) -> PairNetwork[Array]:
        """See `Differentiable.create_initial_parameters`."""
        return create_pair_network(settings, context, output_size=1)

    def forward[T: (Array, TorchTensor)](
        self, parameters: PairNetwork[T], user_indices: T, item_indices: T
    ) -> T:
        """See `Network.forward`."""
        return parameters(user_indices, item_indices, self.settings.leak)

    def compute_loss(self, parameters: PairNetwork[TorchTensor], batch: TrainingBatch) -> TorchTensor:
        """See `Differentiable.compute_loss`."""
        predicted = self.forward(parameters, batch.user_indices, batch.item_indices)
        return (predicted - batch.z_scores[:, :1]).abs().sum()
