"""The interface between the SGD trainer and a rating model or retriever. It imports no torch at run time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from engine.core.parameters import Parameters
from engine.training.base import Settings, Trainable, TrainContext

if TYPE_CHECKING:
    import torch

type TorchTensor = torch.Tensor  # evaluated lazily, so that modules used in serving can name it

FIXED_PREFIX = "fixed."


class SGDSettings(Settings):
    """The settings of the SGD trainer."""

    epochs: int = Field(30, ge=1)
    validation: float = Field(0.1, ge=0, le=0.5)
    batch_size: int = Field(512, ge=1, description="Rows per step; on large data, per worker")
    gpu_batch_size: int = Field(65_536, ge=1, description="Maximum rows to which batches grow on a GPU")
    learning_rate: float = Field(0.001, gt=0, description="Adam's learning rate")
    decay: float = Field(1, gt=0, le=1, description="Factor applied to the learning rate after each epoch")
    hide: float = Field(0, ge=0, lt=1, description="Fraction of training rows treated as a cold-start user's")


@dataclass(frozen=True)
class RowBatch:
    """B interactions on the training device, with R rating columns.

    Attributes:
        user_indices, item_indices: (B,) indices into the tables of the parameters that come with the batch.
        z_scores: (B, R) the standardised ratings, overall first; 0 where missing.
        rated_mask: (B, R) 1.0 where a rating is present, else 0.0.
        user_count: the number of distinct `user_indices`. Counting them on a GPU would block the host.
    """

    user_indices: TorchTensor
    item_indices: TorchTensor
    z_scores: TorchTensor
    rated_mask: TorchTensor
    user_count: int


@dataclass(frozen=True)
class TrainingBatch(RowBatch):
    """The input of one optimisation step.

    Attributes:
        known_user_mask: (B,) 0.0 where the user is anonymous or hidden by the `hide` setting, else 1.0.
        negative_indices: (`negative_count`,) uniformly sampled items, indexed like `item_indices`.
        phase: the index of the training phase.
        generator: the source of randomness for dropout and sampling, which exact resume relies on.
    """

    known_user_mask: TorchTensor
    negative_indices: TorchTensor
    phase: int
    generator: "torch.Generator"


class Differentiable[P: Parameters](Trainable[P]):
    """A rating model or retriever that is trained by stochastic gradient descent.

    `compute_loss` and `compute_device_errors` get an instance of `parameters_type` that holds torch tensors.

    Attributes:
        batches_by_user: whether a batch holds whole histories, so that `batch_size` counts users.
        has_device_validation: whether it implements `compute_device_errors`.
    """

    batches_by_user: ClassVar[bool] = False
    has_device_validation: ClassVar[bool] = False

    @property
    def negative_count(self) -> int:
        """The number of negative items that each step samples."""
        return 0

    @classmethod
    def create_initial_parameters(cls, settings: Any, context: TrainContext) -> P:
        """Initialise the parameters. Integer arrays, and those whose key starts with `fixed.`, are constant.

        Args:
            settings: an instance of `Settings`.
            context: the worker's shard.

        Returns:
            NumPy parameters, without the derived ones. All but the per-user arrays are equal on all workers.
        """
        raise NotImplementedError

    def compute_loss(self, parameters: Any, batch: TrainingBatch) -> TorchTensor:
        """Compute the training loss.

        Args:
            parameters: the per-user and per-item arrays hold only the rows that `batch` refers to.
            batch: the training rows.

        Returns:
            The scalar loss, summed over the rows.
        """
        raise NotImplementedError

    def compute_device_errors(self, parameters: Any, targets: RowBatch, histories: RowBatch) -> TorchTensor:
        """Compute `compute_validation_errors` on the device, so that no parameter is copied to the host.

        Args:
            parameters: the per-user arrays hold only the users of `targets`. Per-item arrays are complete.
            targets: B validation rows.
            histories: those users' training rows for a retriever or with `batches_by_user`, else empty.

        Returns:
            (B,) the errors.
        """
        raise NotImplementedError
