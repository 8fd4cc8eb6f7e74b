"""Travelix's matrix factorisation of implicit feedback, trained with a sampled softmax."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy.special import softmax

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group
from engine.data.interactions import Histories
from engine.data.user_batches import UserBatch
from engine.models.neural.layers import EmbeddingTable, select_rows
from engine.ops.interaction_matrix import InteractionMatrix
from engine.retrieval.base import Retriever, compute_pair_weights
from engine.training.base import TrainContext, Trainer, create_log_range
from engine.training.differentiable import Differentiable, RowBatch, SGDSettings, TorchTensor, TrainingBatch

_INITIAL_STD = 0.02


class ImplicitMfSettings(SGDSettings):
    """The hyperparameters of `implicit-mf`."""

    batch_size: int = Field(2048, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    decay: float = Field(0.9, gt=0, le=1)
    hide: float = Field(0.05, ge=0, lt=1)
    factors: int = Field(64, ge=1, description="Number of latent factors")
    negatives: int = Field(256, ge=1, description="Negative items sampled in each step")
    regularisation: float = Field(0.1, ge=0, description="L2 penalty on the factors, per interaction")


class ImplicitMfTable[T: (Array, TorchTensor)](EmbeddingTable[T]):
    """The (N, F + 1) embeddings of users or items."""

    @property
    def factors(self) -> T:
        """(N, F)"""
        return self.embeddings[:, :-1]

    @property
    def biases(self) -> T:
        """(N,) unused for users, since a softmax over items would cancel them."""
        return self.embeddings[:, -1]


@dataclass(frozen=True)
class ImplicitMfParameters[T: (Array, TorchTensor)](Parameters):
    """The parameters of `implicit-mf`.

    Attributes:
        users, items: one row for each user and for each item.
        shared_user_factors: (F,) added to every user's factors. They are all that a cold-start user has.
        fold_in_weights: (F + 1, F + 1) a ridge regression from the mean embedding of a history's items to
            the user's embedding. None during training.
    """

    users: ImplicitMfTable[T] = stored_group(ImplicitMfTable, "user.{}")
    items: ImplicitMfTable[T] = stored_group(ImplicitMfTable, "item.{}")
    shared_user_factors: T = stored_array("typical")
    fold_in_weights: Array | None = stored_array("fold", optional=True)


class ImplicitMf(Differentiable[ImplicitMfParameters[Array]], Retriever[ImplicitMfParameters[Array]]):
    """An item's logit is its bias plus the dot product of its factors and the user's."""

    name = "implicit-mf"
    Settings = ImplicitMfSettings
    parameters_type = ImplicitMfParameters
    search_space: ClassVar = {
        "learning_rate": create_log_range(3e-3, 3e-2),
        "factors": [32, 64, 128],
        "regularisation": create_log_range(0.02, 0.2),
    }
    has_fold_in = True
    has_device_validation = True

    @property
    def negative_count(self) -> int:
        """See `Differentiable.negative_count`."""
        return int(self.settings.negatives)

    @classmethod
    def create_trainer(cls, settings: ImplicitMfSettings, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`. An epoch repeats each user-item pair by its rounded weight."""
        from engine.training.sgd import create_sgd_trainer

        pairs = context.rows.group_by_pair()
        indices = np.arange(len(pairs)).repeat(compute_pair_weights(pairs).round().astype(np.int64))
        return create_sgd_trainer(cls, settings, replace(context, rows=pairs.select_rows(indices)))

    @classmethod
    def create_initial_parameters(
        cls, settings: ImplicitMfSettings, context: TrainContext
    ) -> ImplicitMfParameters[Array]:
        """See `Differentiable.create_initial_parameters`. Item biases start at the log popularity."""
        users = ImplicitMfTable[Array].create_for_users(context, settings.factors + 1, _INITIAL_STD)
        items = ImplicitMfTable[Array].create_for_items(context, settings.factors + 1, _INITIAL_STD)
        items.biases[:] = np.log(2 * items.counts[:, 0] + 1)  # 0 for an item without interactions
        return ImplicitMfParameters(users, items, np.zeros(settings.factors, np.float32))

    def compute_loss(
        self, parameters: ImplicitMfParameters[TorchTensor], batch: TrainingBatch
    ) -> TorchTensor:
        """See `Differentiable.compute_loss`."""
        user_factors = parameters.users.select_rows(batch.user_indices).factors
        positives = parameters.items.select_rows(batch.item_indices)
        negatives = parameters.items.select_rows(batch.negative_indices)
        queries = user_factors + parameters.shared_user_factors
        positive_logits = (queries * positives.factors).sum(1) + positives.biases
        log_normalisers = _compute_logits(queries, negatives).logsumexp(1).logaddexp(positive_logits)
        penalty = user_factors.square().sum() + positives.factors.square().sum()
        return (log_normalisers - positive_logits).sum() + self.settings.regularisation * penalty

    def compute_device_errors(
        self, parameters: ImplicitMfParameters[TorchTensor], targets: RowBatch, histories: RowBatch
    ) -> TorchTensor:
        """See `Differentiable.compute_device_errors`. The items of a user's history are not ranked."""
        logits = _compute_logits(parameters.users.factors + parameters.shared_user_factors, parameters.items)
        logits.view(-1).index_fill_(
            0, histories.user_indices * logits.shape[1] + histories.item_indices, -np.inf
        )
        logits = select_rows(logits, targets.user_indices)
        target_logits = logits.gather(1, targets.item_indices[:, None])
        return ((logits >= target_logits) & (logits != -np.inf)).sum(1).log1p()

    def compute_derived_parameters(self, context: TrainContext) -> ImplicitMfParameters[Array]:
        """See `Trainable.compute_derived_parameters`."""
        inputs, targets = (
            self._average_item_embeddings(context.rows.to_histories()),
            self.parameters.users.embeddings,
        )
        gram, cross_products = context.communicator.sum([inputs.T @ inputs, inputs.T @ targets])
        weights = np.linalg.solve(gram + np.eye(len(gram)), cross_products)
        return replace(self.parameters, fold_in_weights=weights.astype(np.float32))

    def score_all_items(self, users: UserBatch) -> Array:
        """See `Retriever.score_all_items`."""
        factors = self.parameters.users.select_rows(users.row).factors.astype(np.float64)
        if users.is_changed.any():
            factors[users.is_changed] = self.fold_in_users(users).users.factors[users.is_changed]
        logits = _compute_logits(factors + self.parameters.shared_user_factors, self._float64_items)
        return softmax(logits.clip(-300, 300), axis=1)

    def fold_in_users(self, users: UserBatch) -> ImplicitMfParameters[Array]:
        """See `Trainable.fold_in_users`."""
        assert self.parameters.fold_in_weights is not None, "compute_derived_parameters must be called first"
        embeddings = self._average_item_embeddings(users.history) @ self.parameters.fold_in_weights
        return replace(self.parameters, users=self.parameters.users.replace_embeddings(embeddings))

    def get_embeddings(self, side: Literal["user", "item"]) -> Array:
        """See `Trainable.get_embeddings`."""
        factors = (self.parameters.users if side == "user" else self.parameters.items).factors
        return factors / (np.linalg.norm(factors, axis=1, keepdims=True) + 1e-9)

    def _average_item_embeddings(self, histories: Histories) -> Array:
        """Return (U, F + 1) the mean embedding of each history's distinct items."""
        pairs = histories.group_by_pair()
        matrix = InteractionMatrix.from_histories(pairs)
        return matrix.multiply(1 / pairs.lengths[matrix.user], self._float64_items.embeddings)

    @cached_property
    def _float64_items(self) -> ImplicitMfTable[Array]:
        return self.parameters.items.replace_embeddings(self.parameters.items.embeddings.astype(np.float64))


def _compute_logits[T: (Array, TorchTensor)](queries: T, items: ImplicitMfTable[T]) -> T:
    """Return the (U, I) logits of `items` for the (U, F) `queries`."""
    return queries @ items.factors.T + items.biases
