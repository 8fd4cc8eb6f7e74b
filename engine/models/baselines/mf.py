"""Biased matrix factorisation of the overall rating."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group
from engine.models.neural.layers import EmbeddingTable, select_rows
from engine.models.neural.network import Network
from engine.training.base import TrainContext, create_log_range
from engine.training.differentiable import SGDSettings, TorchTensor, TrainingBatch

_INITIAL_STD = 0.02


class MfSettings(SGDSettings):
    """The hyperparameters of `mf`."""

    batch_size: int = Field(4096, ge=1)
    learning_rate: float = Field(0.02, gt=0)
    decay: float = Field(0.85, gt=0, le=1)
    factors: int = Field(16, ge=1, description="Number of latent factors")
    factor_shrink: float = Field(12, ge=0, description="L2 penalty on each user's and item's factors")
    bias_shrink: float = Field(3, ge=0, description="L2 penalty on each user's and item's bias")


class MfTable[T: (Array, TorchTensor)](EmbeddingTable[T]):
    """The (N, 1 + F) embeddings of users or items."""

    @property
    def biases(self) -> T:
        """(N,)"""
        return self.embeddings[:, 0]

    @property
    def factors(self) -> T:
        """(N, F)"""
        return self.embeddings[:, 1:]

    def compute_l2_penalties(
        self: "MfTable[TorchTensor]", bias_weight: float, factor_weight: float
    ) -> TorchTensor:
        """Return (N,) `bias_weight` times the squared bias plus `factor_weight` times the squared factors."""
        weights = self.embeddings.new_full(self.embeddings.shape[1:], factor_weight)
        weights[:1].fill_(bias_weight)
        return self.embeddings.square() @ weights


@dataclass(frozen=True)
class MfParameters[T: (Array, TorchTensor)](Parameters):
    """The parameters of `mf`, in units of the overall rating's z-score.

    Attributes:
        users, items: one row for each user and for each item.
        global_bias: (1,).
    """

    users: MfTable[T] = stored_group(MfTable, "user.{}")
    items: MfTable[T] = stored_group(MfTable, "item.{}")
    global_bias: T = stored_array("mean")


class Mf(Network[MfParameters[Array]]):
    """Predicts the sum of three biases and the dot product of the user's and the item's factors."""

    name = "mf"
    Settings = MfSettings
    parameters_type = MfParameters
    search_space: ClassVar = {
        "learning_rate": create_log_range(5e-3, 5e-2),
        "factors": [4, 8, 16, 32],
        "factor_shrink": create_log_range(4, 40),
        "bias_shrink": create_log_range(1, 20),
    }
    defines_related_items = True
    has_device_validation = True

    @classmethod
    def create_initial_parameters(cls, settings: MfSettings, context: TrainContext) -> MfParameters[Array]:
        """See `Differentiable.create_initial_parameters`."""
        return MfParameters(
            users=MfTable.create_for_users(context, 1 + settings.factors, _INITIAL_STD),
            items=MfTable.create_for_items(context, 1 + settings.factors, _INITIAL_STD),
            global_bias=np.zeros(1, np.float32),
        )

    def forward[T: (Array, TorchTensor)](
        self, parameters: MfParameters[T], user_indices: T, item_indices: T
    ) -> T:
        """See `Network.forward`."""
        users, items = parameters.users.select_rows(user_indices), parameters.items.select_rows(item_indices)
        biases = parameters.global_bias + users.biases + items.biases
        return (biases + (users.factors * items.factors).sum(1))[:, None]

    def compute_loss(self, parameters: MfParameters[TorchTensor], batch: TrainingBatch) -> TorchTensor:
        """See `Differentiable.compute_loss`. It is the squared error plus L2 penalties."""
        predicted = self.forward(parameters, batch.user_indices, batch.item_indices)
        return (
            (predicted - batch.z_scores[:, :1]).square().sum()
            + self._compute_penalty(parameters.users, batch.user_indices)
            + self._compute_penalty(parameters.items, batch.item_indices)
        )

    def _compute_penalty(self, table: MfTable[TorchTensor], indices: TorchTensor) -> TorchTensor:
        """Each user's or item's penalty is divided among its reviews, so that it counts once per epoch."""
        penalties = table.compute_l2_penalties(self.settings.bias_shrink, self.settings.factor_shrink)
        return select_rows(penalties / table.counts[:, 0].clip(min=1), indices).sum()

    def get_embeddings(self, side: Literal["user", "item"]) -> Array:
        """See `Trainable.get_embeddings`."""
        return (self.parameters.users if side == "user" else self.parameters.items).embeddings
