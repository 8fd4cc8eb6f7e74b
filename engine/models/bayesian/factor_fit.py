"""The result of training the factors, from which a model fits its remaining parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.core.arrays import Array
from engine.data.interactions import Histories
from engine.models.bayesian.parameters import (
    Factors,
)
from engine.models.bayesian.posterior import (
    BIAS,
    LeaveOneOut,
    Sites,
)
from engine.training.base import TrainContext

if TYPE_CHECKING:
    from engine.ops.torch_interaction_matrix import TorchInteractionMatrix


@dataclass
class FittedUsers:
    """The result of inference for U users with N reviews."""

    history: Histories
    mean: Array  # (U, D)
    variance: Array  # (U, D)
    table_effect: Array  # (U, D) the user table's part of the prior mean
    sites: Sites[Array]

    @property
    def reviewer_bias(self) -> Array:
        """(N,) the bias of each review's user."""
        return self.mean[self.history.user_index, BIAS]


@dataclass
class FittedUserBlock(FittedUsers):
    """A block of training users, after the last epoch."""

    matrix: "TorchInteractionMatrix"
    leave_one_out: LeaveOneOut[Array]


@dataclass
class FactorFit:
    """One worker's result of training the factors.

    Attributes:
        refit_without: from an (N,) mask of held-out reviews for each block, to the item means and each
            block's user means after further epochs without those reviews.
    """

    context: TrainContext
    factors: Factors[Array]
    likelihood: Any
    blocks: list[FittedUserBlock]
    refit_without: Callable[[Sequence[Array]], tuple[Array, list[Array]]]
