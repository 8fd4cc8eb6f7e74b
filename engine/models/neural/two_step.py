"""Two networks: one predicts the criteria, and one aggregates them into the overall rating.

After Nassar, Jafar and Rahhal, "A novel deep multi-criteria collaborative filtering model",
Knowledge-Based Systems 187, 2020. Without criteria in the data, the first predicts the overall rating.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from engine.core.arrays import Array, split_range
from engine.core.parameters import Parameters, stored_array, stored_group, stored_sequence
from engine.models.base import CriteriaPrediction, Estimate
from engine.models.neural.dnn import Dnn, DnnSettings, PairNetwork, create_pair_network
from engine.models.neural.layers import InitializationStream, Linear, apply_layers, create_layers
from engine.models.neural.network import Network
from engine.training.base import TrainContext, ValidationMetric, create_log_range
from engine.training.differentiable import RowBatch, TorchTensor, TrainingBatch


class PaperSettings(DnnSettings):
    """The hyperparameters of `two-step-paper`."""

    overall_layers: tuple[PositiveInt, ...] = Field(
        (64, 32, 16, 8), description="Hidden layer sizes of the aggregation network"
    )
    criteria_loss: Literal["absolute", "squared"] = "absolute"
    shrink: float = Field(0, ge=0, description="Pseudo-count that shrinks users to the cold-start embedding")
    joint: bool = Field(False, description="Add a phase that trains both networks end to end")


class TwoStepSettings(PaperSettings):
    """The hyperparameters of `two-step`."""

    hide: float = Field(0.3, ge=0, lt=1)
    shrink: float = Field(10, ge=0)
    joint: bool = True
    criteria_loss: Literal["absolute", "squared"] = "squared"
    # With plain ReLU, the criteria network often predicts the same for every poorly rated item.
    leak: float = Field(0.2, ge=0, lt=1)
    embedding_spread: float = Field(1e-4, gt=0)
    layer_spread: float = Field(0, ge=0)
    batch_size: int = Field(1024, ge=1)
    learning_rate: float = Field(0.002, gt=0)
    decay: float = Field(0.7, gt=0, le=1)
    patience: int = Field(2, ge=1)


@dataclass(frozen=True)
class TwoStepParameters[T: (Array, TorchTensor)](Parameters):
    """The parameters of both two-step models.

    Attributes:
        criteria_network: from embeddings of size D to the z-scores of K = max(C, 1) criteria.
        aggregation_layers: from those K z-scores to that of the overall rating.
        cold_start_embedding: (D,) the embedding of an unknown user, towards which others are shrunk.
    """

    criteria_network: PairNetwork[T] = stored_group(PairNetwork)
    aggregation_layers: tuple[Linear[T], ...] = stored_sequence(Linear, "overall.{}")
    cold_start_embedding: T = stored_array("typical")


class TwoStepPaper(Network[TwoStepParameters[Array]]):
    """The model with the paper's hyperparameters."""

    name = "two-step-paper"
    Settings = PaperSettings
    parameters_type = TwoStepParameters
    search_space: ClassVar = Dnn.search_space
    has_criteria = True
    has_device_validation = True

    @classmethod
    def get_phase_metrics(cls, settings: PaperSettings) -> tuple[ValidationMetric, ...]:
        """See `Trainable.get_phase_metrics`."""
        first_metric: ValidationMetric = "rmse" if settings.criteria_loss == "squared" else "mae"
        return (first_metric, "mae") if settings.joint else (first_metric,)

    @classmethod
    def create_initial_parameters(
        cls, settings: PaperSettings, context: TrainContext
    ) -> TwoStepParameters[Array]:
        """See `Differentiable.create_initial_parameters`."""
        output_size = max(context.shape.criterion_count, 1)
        rng = context.create_shared_rng(InitializationStream.AGGREGATION_LAYERS)
        return TwoStepParameters(
            create_pair_network(settings, context, output_size),
            create_layers([output_size, *settings.overall_layers, 1], rng, settings.layer_spread),
            np.zeros(settings.width, np.float32),
        )

    def forward[T: (Array, TorchTensor)](
        self, parameters: TwoStepParameters[T], user_indices: T, item_indices: T
    ) -> T:
        """See `Network.forward`. It returns the (P, K) outputs of the criteria network."""
        users = parameters.criteria_network.users
        user_weights = users.counts.clip(max=1)
        if self.settings.shrink:
            # An embedding fitted to one review only memorises it, so the first review is not counted.
            later_counts = users.counts - user_weights
            user_weights = later_counts / (later_counts + self.settings.shrink)
        embeddings = user_weights * users.embeddings + (1 - user_weights) * parameters.cold_start_embedding
        network = replace(parameters.criteria_network, users=users.replace_embeddings(embeddings))
        return network(user_indices, item_indices, self.settings.leak)

    def _apply_aggregation[T: (Array, TorchTensor)](self, parameters: TwoStepParameters[T], z_scores: T) -> T:
        return apply_layers(parameters.aggregation_layers, z_scores, self.settings.leak)

    def compute_loss(self, parameters: TwoStepParameters[TorchTensor], batch: TrainingBatch) -> TorchTensor:
        """See `Differentiable.compute_loss`."""
        predicted = self.forward(parameters, batch.user_indices, batch.item_indices)
        output_size = predicted.shape[1]
        targets, rated_mask = batch.z_scores[:, -output_size:], batch.rated_mask[:, -output_size:]
        errors = (predicted - targets) * rated_mask
        criteria_loss = (errors.square() if self.settings.criteria_loss == "squared" else errors.abs()).sum()
        # In phase 0 no gradient flows between the networks, which equals training them separately.
        inputs = predicted if batch.phase else targets + (1 - rated_mask) * predicted.detach()
        overall_errors = self._apply_aggregation(parameters, inputs) - batch.z_scores[:, :1]
        return criteria_loss / output_size + overall_errors.abs().sum()

    def _predict_on_device(
        self, parameters: TwoStepParameters[TorchTensor], targets: RowBatch, histories: RowBatch
    ) -> TorchTensor:
        z_scores = self.forward(parameters, targets.user_indices, targets.item_indices)
        return self._to_overall_ratings(self._apply_aggregation(parameters, z_scores))

    def predict_pairs(self, profiles: Array, user_indices: Array, items: Array) -> CriteriaPrediction[Array]:
        """See `Model.predict_pairs`. `aggregate` also gets the (P, K) amounts by which the criteria were
        clipped to their scales, since its network was trained on unclipped predictions."""
        z_scores = super().predict_pairs(profiles, user_indices, items).aggregation_inputs
        criteria, excess = (
            self.shape.unstandardise(z_scores[:, : self.shape.criterion_count], first_column=1),
            z_scores.copy(),
        )
        excess[:, : self.shape.criterion_count] -= self.shape.standardise(criteria, first_column=1)
        return CriteriaPrediction(criteria, excess)

    def aggregate(self, prediction: CriteriaPrediction[Array]) -> Estimate:
        """See `Model.aggregate`."""
        z_scores = prediction.aggregation_inputs.copy()
        z_scores[:, : self.shape.criterion_count] += self.shape.standardise(
            prediction.criteria, first_column=1
        )
        overall_z_scores = [
            self._apply_aggregation(self.dense_parameters, z_scores[chunk])
            for chunk in split_range(len(z_scores), self.max_pairs_per_call)
        ]
        return Estimate(self.shape.unstandardise(np.concatenate(overall_z_scores))[:, 0])


class TwoStep(TwoStepPaper):
    """The paper's model with a learned cold-start embedding and a phase of joint training."""

    name = "two-step"
    Settings = TwoStepSettings
    search_space: ClassVar = Dnn.search_space | {
        "leak": [0.1, 0.2, 0.4],
        "shrink": create_log_range(3, 100),
        "decay": {"low": 0.5, "high": 1},
    }
