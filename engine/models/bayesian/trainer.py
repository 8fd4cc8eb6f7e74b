"""Training on CPU or CUDA: each epoch updates the users, a block at a time, and then the items.

A block's covariances exist only during its update, so memory is linear in the number of reviews. Users are
sharded across workers, which sum the items' statistics once per epoch.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from engine.core.arrays import Array, Arrays, add_prefix, select_prefix, split_segments, take_rows
from engine.core.communicator import Communicator
from engine.core.memory import release_unused_memory
from engine.core.tensors import to_arrays, to_tensor
from engine.core.threads import map_parallel
from engine.data.interactions import Histories
from engine.data.statistics import DatasetStatistics
from engine.models.bayesian.cooccurrence import fit_cooccurrence
from engine.models.bayesian.factor_fit import FactorFit, FittedUserBlock
from engine.models.bayesian.parameters import BayesianParameters, Factors, Likelihood, Prior, convert_arrays
from engine.models.bayesian.posterior import (
    BIAS,
    GaussianPosterior,
    LeaveOneOut,
    Sites,
    SufficientStatistics,
    UserUpdate,
    list_statistic_terms,
    update_users,
)
from engine.models.bayesian.prior_features import (
    build_history_features,
    compute_user_cooccurrence,
    fit_feature_origin,
)
from engine.models.bayesian.prior_fit import PriorEstimator
from engine.models.bayesian.settings import BayesianSettings, BayesianStream
from engine.models.levels import compute_level_statistics
from engine.ops.torch_interaction_matrix import TorchInteractionMatrix
from engine.training.base import TrainContext

_REVIEWS_PER_BLOCK = {"cpu": 1 << 19, "cuda": 1 << 20}
_USER_COST = 8  # a user's matrices need as much memory as this many reviews
_REFIT_EPOCHS = 2
_MIN_FEATURE_SUPPORT = 3  # reviewed items at or beyond each bound of a feature's range


@dataclass
class _UserBlock:
    """U consecutive users with N reviews."""

    history: Histories
    matrix: TorchInteractionMatrix
    features: Tensor  # (U, 2 + K + G) history features, then the user table's
    sites: Sites[Tensor]
    is_included: Tensor | bool = True  # (N,) False for a held-out review

    def set_sites(self, sites: Sites[Tensor]) -> None:
        """Store `sites`, with no precision for held-out reviews."""
        self.sites = replace(sites, precision=sites.precision * self.is_included)


class _FactorModel(Protocol):
    """What the trainer needs of `BayesianFactorModel`, which documents these members."""

    likelihood_type: ClassVar[type[Likelihood]]

    def __init__(self, settings: Any, shape: DatasetStatistics, parameters: Any) -> None: ...
    @classmethod
    def fit_shared_parameters(cls, settings: Any, fit: FactorFit) -> Any: ...
    def build_user_parameters(self, users: FittedUserBlock) -> Any: ...
    def fold_in_histories(self, history: Histories, table_effect: Array) -> Any: ...


class FactorTrainer:
    """The `Trainer` of a `BayesianFactorModel`. An epoch replaces its parameters, and modifies none."""

    def __init__(
        self, model_type: type[_FactorModel], settings: BayesianSettings, context: TrainContext
    ) -> None:
        self._model_type, self._settings, self._context = model_type, settings, context
        communicator = context.communicator
        history, users = context.rows.to_visitor_histories(include_empty=True)
        self._anonymous_count = int((users < 0).sum())
        item_counts = communicator.sum(np.bincount(history.item, minlength=context.shape.item_count))
        self._is_reviewed = self._to_tensor(item_counts > 0)
        trait_count = settings.traits or _choose_trait_count(history.lengths, communicator)
        user_table, item_table = (
            table if settings.features else table[:, :0]
            for table in (context.user_features, context.item_features)
        )
        self._user_table_width = user_table.shape[1]

        rank = min(4 * trait_count, 32) if settings.picks is None else settings.picks
        item_cooccurrence, item_vectors = fit_cooccurrence(history, item_counts, rank, context)
        item_origin = fit_feature_origin(item_counts, item_vectors, Communicator())
        feature_range = _compute_feature_range(item_table[item_counts > 0])
        item_history_features = build_history_features(item_counts, item_vectors, item_origin)
        self._item_features = self._to_tensor(
            np.hstack([item_history_features, item_table.clip(*feature_range)])
        )

        spans = split_segments(history.offsets, _REVIEWS_PER_BLOCK[context.device.split(":")[0]], _USER_COST)
        by_block = map_parallel(
            lambda span: compute_user_cooccurrence(history.slice_users(*span), item_cooccurrence), spans
        )
        user_vectors = np.vstack([item_cooccurrence[:0], *by_block])  # a worker may have no users
        user_origin = fit_feature_origin(history.lengths, user_vectors, communicator)

        likelihood = model_type.likelihood_type.from_levels(compute_level_statistics(context))
        variance = np.full(trait_count + 1, likelihood.initial_variance)
        rng = context.create_shared_rng(BayesianStream.ITEM_INITIALISATION)
        mean = rng.normal(0, 0.6 * variance**0.5, (len(item_counts), len(variance)))
        mean[:, BIAS] = 0
        covariance = np.broadcast_to(np.diag(variance), (len(mean), len(variance), len(variance)))
        user_prior, item_prior = (
            Prior(np.zeros((item_history_features.shape[1] + table.shape[1], len(variance))), variance)
            for table in (user_table, item_table)
        )
        items = GaussianPosterior(mean * (item_counts > 0)[:, None], covariance)
        factors = Factors(items, user_prior, item_prior, item_cooccurrence, user_origin, feature_range)
        self._factors: Factors[Tensor] = convert_arrays(factors, self._to_tensor)
        self._likelihood: Likelihood[Tensor] = convert_arrays(likelihood, self._to_tensor)

        def create_block(span: tuple[int, int]) -> _UserBlock:
            block, rows = history.slice_users(*span), slice(*span)
            features = build_history_features(block.lengths, user_vectors[rows], user_origin)
            sites = likelihood.create_sites(
                block, np.zeros((len(block), len(variance))), context.shape, settings
            )
            return _UserBlock(
                history=block,
                matrix=TorchInteractionMatrix(block.offsets, block.item, context.device),
                features=self._to_tensor(np.hstack([features, take_rows(user_table, users[rows])])),
                sites=convert_arrays(sites, self._to_tensor),
            )

        self._blocks = list(map_parallel(create_block, spans))

    def run_epoch(self, phase: int, epoch: int, report_progress: Callable[[float], None]) -> None:
        """See `Trainer.run_epoch`."""
        factors, communicator, items = self._factors, self._context.communicator, self._get_items()
        item_sums = [torch.zeros_like(rows) for rows in (items.design_outer, items.mean, items.design_outer)]
        user_estimator, item_estimator = map(PriorEstimator, (factors.user_prior, factors.item_prior))
        likelihood_statistics = []
        for index, block in enumerate(self._blocks):
            update = self._update_users(block, items)
            sites, statistics = self._likelihood.update_sites(update, self._settings, epoch > 0)
            block.set_sites(sites)
            likelihood_statistics.append(statistics)
            user_estimator.add_posteriors(block.features, update.users, block.matrix.offsets.diff() > 0)
            terms = list_statistic_terms(
                update.users, block.matrix.gather_user_rows, block.sites, update.affinity
            )
            for total, (weights, rows) in zip(item_sums, terms, strict=True):
                block.matrix.add_transposed_product(weights, rows, total)
            report_progress(index / len(self._blocks))
        for total in (*item_sums, user_estimator.statistics):
            communicator.all_reduce(total)

        prior_mean = self._item_features @ factors.item_prior.coefficients
        item_statistics = SufficientStatistics(*item_sums)
        items = item_statistics.compute_posterior(torch, prior_mean, factors.item_prior.variance)
        by_worker = communicator.all_gather([statistics.cpu() for statistics in likelihood_statistics])
        total = torch.stack([statistics for blocks in by_worker for statistics in blocks]).sum(0)
        self._likelihood = self._likelihood.update_parameters(
            total.to(prior_mean.device), item_statistics.compute_degrees_of_freedom(items).sum()
        )
        item_estimator.add_posteriors(self._item_features, items, self._is_reviewed)
        user_prior, item_prior = (
            estimator.estimate_prior(epoch, self._settings.feature_shrink, self._likelihood.initial_variance)
            for estimator in (user_estimator, item_estimator)
        )
        self._factors = replace(factors, items=items, user_prior=user_prior, item_prior=item_prior)

    def get_parameters(self) -> BayesianParameters:
        """See `Trainer.get_parameters`. The users are updated once more, to match the final items."""
        factors = Factors.from_arrays(to_arrays(self._factors.to_arrays()))
        likelihood = self._likelihood.from_arrays(to_arrays(self._likelihood.to_arrays()))
        prior_mean = _to_numpy(self._item_features @ self._factors.item_prior.coefficients)
        is_unseen = ~_to_numpy(self._is_reviewed)
        factors.items.mean[is_unseen] = prior_mean[is_unseen]
        blocks = self._fit_blocks()
        fit = FactorFit(self._context, factors, likelihood, blocks, self._refit_without)
        shared = self._model_type.fit_shared_parameters(self._settings, fit)

        model = self._model_type(self._settings, self._context.shape, shared)
        empty_history = self._context.rows.to_histories().select_users(np.array([-1]))
        cold_start_user = model.fold_in_histories(empty_history, np.zeros((1, prior_mean.shape[1])))
        cold_start_user = convert_arrays(cold_start_user, lambda array: array.astype(np.float32))
        by_block = [users.to_arrays() for users in map_parallel(model.build_user_parameters, blocks)]
        arrays = {
            key: np.concatenate([array[:0], *(block[key] for block in by_block)], dtype=np.float32)
            for key, array in cold_start_user.to_arrays().items()
        }
        users = convert_arrays(
            cold_start_user.from_arrays(arrays), lambda rows: rows[self._anonymous_count :]
        )
        return replace(shared, users=users, cold_start_user=cold_start_user)

    def get_state(self) -> Arrays:
        """See `Trainer.get_state`."""
        state = add_prefix("shared", to_arrays(self._factors.to_arrays() | self._likelihood.to_arrays()))
        for index, block in enumerate(self._blocks):
            state |= add_prefix(f"block{index}", to_arrays(block.sites.to_arrays()))
        return state

    def load_state(self, state: Arrays) -> None:
        """See `Trainer.load_state`."""
        tensors: dict[str, Any] = {key: self._to_tensor(array) for key, array in state.items()}
        shared = select_prefix("shared", tensors)
        self._factors, self._likelihood = Factors.from_arrays(shared), self._likelihood.from_arrays(shared)
        for index, block in enumerate(self._blocks):
            block.sites = block.sites.from_arrays(select_prefix(f"block{index}", tensors))

    def _get_items(self) -> GaussianPosterior[Tensor]:
        """Return a shallow copy, so that its cached tables are freed after use."""
        return replace(self._factors.items)

    def _update_users(self, block: _UserBlock, items: GaussianPosterior[Tensor]) -> UserUpdate[Tensor]:
        prior = self._factors.user_prior
        return update_users(
            block.matrix, items, block.sites, block.features @ prior.coefficients, prior.variance
        )

    def _fit_blocks(self) -> list[FittedUserBlock]:
        items = self._get_items()

        def fit_block(block: _UserBlock) -> FittedUserBlock:
            update = self._update_users(block, items)
            table_features = block.features[:, block.features.shape[1] - self._user_table_width :]
            return FittedUserBlock(
                history=block.history,
                mean=_to_numpy(update.users.mean),
                variance=_to_numpy(update.users.variance),
                table_effect=_to_numpy(self._factors.user_prior.apply_table_features(table_features)),
                sites=convert_arrays(block.sites, _to_numpy),
                matrix=block.matrix,
                leave_one_out=LeaveOneOut(*map(_to_numpy, update.leave_one_out())),
            )

        return [fit_block(block) for block in self._blocks]

    def _refit_without(self, masks: Sequence[Array]) -> tuple[Array, list[Array]]:
        release_unused_memory()
        trainer = copy(self)
        trainer._blocks = [
            replace(block, is_included=self._to_tensor(~mask))
            for block, mask in zip(self._blocks, masks, strict=True)
        ]
        for block in trainer._blocks:
            block.set_sites(block.sites)
        for _ in range(_REFIT_EPOCHS):
            trainer.run_epoch(0, self._settings.epochs, lambda fraction: None)
        items = trainer._get_items()
        user_means = [_to_numpy(trainer._update_users(block, items).users.mean) for block in trainer._blocks]
        return _to_numpy(items.mean), user_means

    def _to_tensor(self, array: Array) -> Tensor:
        if array.dtype.kind == "f":
            array = array.astype(np.float32, order="C")
        return to_tensor(array, self._context.device)


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.contiguous().cpu().numpy()


def _choose_trait_count(lengths: Array, communicator: Communicator) -> int:
    """Choose by the geometric mean, over reviews, of the length of the reviewer's history."""
    log_sum, review_count = communicator.sum([lengths @ np.log(lengths.clip(min=1)), lengths.sum()])
    return int(np.clip(round(2 * np.sqrt(np.expm1(log_sum / review_count))), 2, 12))


def _compute_feature_range(features: Array) -> Array:
    """Return (2, F) bounds that exclude the outliers among (I, F) `features`."""
    if len(features) < 2 * _MIN_FEATURE_SUPPORT:
        return np.zeros((2, features.shape[1]), np.float32)
    ranks = [_MIN_FEATURE_SUPPORT - 1, len(features) - _MIN_FEATURE_SUPPORT]
    return np.partition(features, ranks, 0)[ranks]
