"""What rating models and retrievers share: settings, typed parameters, and a trainer for the one loop.

In training, each array with one row per user is sharded across the workers. All others are replicated.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, Self, runtime_checkable

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from engine.core.arrays import Array, Arrays, pad_rows
from engine.core.communicator import Communicator
from engine.core.parameters import ITEM_PREFIX, USER_PREFIX, Parameters
from engine.data.interactions import Histories, Interactions
from engine.data.statistics import DatasetStatistics
from engine.data.user_batches import HistoryChange, UserBatch

ValidationMetric = Literal["mae", "rmse", "rank"]


class Settings(BaseModel):
    """The settings of the training loop. Each rating model and retriever adds its own."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    epochs: int = Field(1, ge=1, description="Maximum number of epochs in each phase")
    validation: float = Field(0, ge=0, le=0.5, description="Fraction of rows held out for early stopping")
    patience: int = Field(2, ge=1, description="Epochs without improvement before a phase stops early")
    refit: bool = Field(True, description="Retrain on all rows for the best number of epochs")


class RandomStream(IntEnum):
    """Names an independent sequence of random numbers. Each package subclasses it with its own members.

    A member's value is part of the seed, so changing it changes the trained model.
    """


@dataclass(frozen=True)
class TrainContext:
    """One worker's shard of a training run.

    Attributes:
        rows: all interactions of this worker's users, who are indexed from 0, and a share of the anonymous
            ones. A rating model gets only reviews, and a retriever only preference rows.
        shape: the sizes and scales of the whole data set.
        communicator: the collectives among the workers.
        seed: the same on every worker.
        device: the torch device to train on.
        item_features: (I, F) float32, encoded from the item table. F is 0 without one.
        user_features: (U, G) float32, encoded from the user table, for this worker's U users.
        item_table: the item table, with I rows or no columns.
    """

    rows: Interactions
    shape: DatasetStatistics
    communicator: Communicator
    seed: int = 0
    device: str = "cpu"
    item_features: Array = field(default_factory=lambda: np.zeros((0, 0)))
    user_features: Array = field(default_factory=lambda: np.zeros((0, 0)))
    item_table: pa.Table = field(default_factory=lambda: pa.table({}))

    def create_shared_rng(self, stream: RandomStream, *indices: int) -> np.random.Generator:
        """Create a random generator that gives the same numbers on every worker.

        Args:
            stream: what the numbers are for.
            *indices: distinguish several generators of one stream, such as one for each block.

        Returns:
            A new generator.
        """
        return np.random.default_rng([self.seed, 0, stream, *indices])

    def create_worker_rng(self, stream: RandomStream, *indices: int) -> np.random.Generator:
        """Create a random generator that gives different numbers on each worker.

        Args:
            stream: what the numbers are for.
            *indices: distinguish several generators of one stream, such as one for each block.

        Returns:
            A new generator.
        """
        return np.random.default_rng([self.seed, 1 + self.communicator.rank, stream, *indices])


class Trainer(Protocol):
    """The optimisation of one model's parameters, which the training loop drives an epoch at a time."""

    def run_epoch(self, phase: int, epoch: int, report_progress: Callable[[float], None]) -> float | None:
        """Make one pass over the rows.

        Args:
            phase: the index of the training phase.
            epoch: the index of the epoch in that phase.
            report_progress: called with the fraction of the epoch that is complete.

        Returns:
            The mean training loss, or None if the trainer has none.
        """

    def get_parameters(self) -> Parameters:
        """Return the current parameters, which later epochs do not modify."""

    def get_state(self) -> Mapping[str, Array]:
        """Return a copy of everything that `load_state` needs to resume from here, for a checkpoint."""

    def load_state(self, state: Arrays) -> None:
        """Resume from a checkpoint.

        Args:
            state: a result of `get_state`.
        """


@runtime_checkable
class ValidatingTrainer(Trainer, Protocol):
    """A trainer that can validate on its device, without copying the parameters to the host."""

    def create_validator(self, validation_rows: Interactions) -> Callable[[], Array] | None:
        """Prepare validation on the device.

        Args:
            validation_rows: this worker's held-out rows.

        Returns:
            A function that gives their errors under the current parameters, or None if unsupported.
        """


class Trainable[P: Parameters]:
    """A rating model or retriever: its parameters, and the code that trains, applies and updates them.

    Attributes:
        name: the name by which users select it.
        Settings: the class of its hyperparameters.
        parameters_type: the class of its parameters.
        search_space: by setting, the list of choices or the range that tuning samples from.
        uses_features: whether it reads the item and user tables.
        defines_related_items: whether `get_embeddings` alone decides which items are similar.
        has_fold_in: whether a new history changes its output without retraining.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[Settings]] = Settings
    parameters_type: ClassVar[type[Parameters]] = Parameters
    search_space: ClassVar[Mapping[str, Any]] = {}
    uses_features: ClassVar[bool] = False
    defines_related_items: ClassVar[bool] = False
    has_fold_in: ClassVar[bool] = False

    def __init__(self, settings: Any, shape: DatasetStatistics, parameters: P) -> None:
        """Args:
        settings: an instance of `Settings`.
        shape: the sizes and scales of the data.
        parameters: an instance of `parameters_type`.
        """
        self.settings, self.shape, self.parameters = settings, shape, parameters

    @classmethod
    def from_arrays(cls, settings: Any, shape: DatasetStatistics, arrays: Arrays) -> Self:
        """Build a model from stored arrays.

        Args:
            settings: an instance of `Settings`.
            shape: the sizes and scales of the data.
            arrays: the parameters, by stored key.

        Returns:
            The model.
        """
        return cls(settings, shape, cls.parameters_type.from_arrays(arrays))  # type: ignore[arg-type]

    @cached_property
    def stored_arrays(self) -> Arrays:
        """The parameters by stored key, for code that saves, shards or resizes any model."""
        return self.parameters.to_arrays()

    def __reduce__(self) -> tuple[type, tuple[Any, DatasetStatistics, P]]:
        return type(self), (self.settings, self.shape, self.parameters)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings)
        return f"{type(self).__name__}({settings})"

    @classmethod
    def get_phase_metrics(cls, settings: Any) -> tuple[ValidationMetric, ...]:
        """List the training phases. Each starts from the best epoch of the previous one.

        Args:
            settings: an instance of `Settings`.

        Returns:
            The metric that early stopping monitors in each phase.
        """
        raise NotImplementedError

    @classmethod
    def create_trainer(cls, settings: Any, context: TrainContext) -> Trainer:
        """Start training on one worker.

        Args:
            settings: an instance of `Settings`.
            context: the worker's shard.

        Returns:
            A trainer with initial parameters.
        """
        raise NotImplementedError

    def compute_derived_parameters(self, context: TrainContext) -> P:
        """Compute the parameters that follow from the trained ones and the training rows.

        Args:
            context: the worker's shard.

        Returns:
            All parameters, with the derived ones filled in.
        """
        return self.parameters

    def compute_validation_errors(self, histories: Histories, validation_rows: Interactions) -> Array:
        """Measure the errors for early stopping, with the code that serves the model.

        Args:
            histories: the training rows of a worker's users.
            validation_rows: that worker's held-out rows.

        Returns:
            (N,) a rating model's absolute error on each row, or a retriever's log rank of a sample of them.
        """
        raise NotImplementedError

    def get_embeddings(self, side: Literal["user", "item"]) -> Array | None:
        """Get points that are close for similar users or items.

        Args:
            side: whose points.

        Returns:
            (U, D) or (I, D) embeddings, or None if the model has none.
        """
        return None

    def apply_item_features(self, features: Array, is_unseen: Array) -> P:
        """Follow new items, or a change to the item table.

        Args:
            features: (I, F) the current features of every item.
            is_unseen: (I,) bool, the items that this model has no interaction with.

        Returns:
            The updated parameters.
        """
        return self.parameters

    def apply_history_change(self, change: HistoryChange) -> P:
        """Follow added or corrected interactions, in all parameters but the per-user ones.

        Args:
            change: the affected users' histories, before and after.

        Returns:
            The updated parameters.
        """
        return self.parameters

    def fold_in_users(self, users: UserBatch) -> P:
        """Estimate per-user parameters from histories, without retraining.

        Args:
            users: a batch of B users.

        Returns:
            The parameters, in which each per-user array that can be estimated is replaced by the batch's B
            rows. Every other array is the same object as before.
        """
        return self.parameters

    def replace_parameters(self, parameters: P) -> Self:
        """Return a model with the same settings and the given `parameters`."""
        return type(self)(self.settings, self.shape, parameters)

    def replace_arrays(self, arrays: Arrays) -> Self:
        """Return a model in which the given `arrays`, by stored key, replace the present ones."""
        return self.from_arrays(self.settings, self.shape, self.stored_arrays | arrays)

    def resize(self, user_count: int, item_count: int) -> Self:
        """Add rows of zeros for new users and items.

        Args:
            user_count, item_count: the minimum number of rows in each per-user and per-item array.

        Returns:
            The larger model.
        """
        arrays = dict(self.stored_arrays)
        for prefix, count in ((USER_PREFIX, user_count), (ITEM_PREFIX, item_count)):
            arrays |= {key: pad_rows(array, count) for key, array in arrays.items() if key.startswith(prefix)}
        return self.from_arrays(self.settings, replace(self.shape, item_count=item_count), arrays)


def create_log_range(low: float, high: float) -> dict[str, Any]:
    """Return a `search_space` entry that is sampled log-uniformly between `low` and `high`."""
    return {"low": low, "high": high, "log": True}
