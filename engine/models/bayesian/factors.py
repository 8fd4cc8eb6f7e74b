"""The base class of `matchbox` and `hybrid`: fold-in, and updates without retraining."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from engine.core.arrays import Array, split_segments, take_rows
from engine.data.interactions import Histories
from engine.data.user_batches import HistoryChange, UserBatch
from engine.models.base import Model
from engine.models.bayesian.factor_fit import FactorFit, FittedUsers
from engine.models.bayesian.item_update import ItemCavity, ItemMessages
from engine.models.bayesian.parameters import (
    BayesianParameters,
    Likelihood,
    UserParameters,
    convert_arrays,
)
from engine.models.bayesian.posterior import (
    BIAS,
    GaussianPosterior,
    UserUpdate,
    update_users,
)
from engine.models.bayesian.prior_features import build_history_features, compute_user_cooccurrence
from engine.ops.interaction_matrix import InteractionMatrix
from engine.training.base import TrainContext, Trainer

_REVIEWS_PER_BATCH = 1 << 16


class BayesianFactorModel[P: BayesianParameters, U: UserParameters](Model[P]):
    """A subclass names its likelihood, builds its parameters `P` and user parameters `U`, and scores."""

    has_distributions = True
    has_fold_in = True
    uses_features = True
    likelihood_type: ClassVar[type[Likelihood]]

    @classmethod
    def create_trainer(cls, settings: Any, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`."""
        from engine.models.bayesian.trainer import FactorTrainer

        return FactorTrainer(cls, settings, context)

    @classmethod
    def fit_shared_parameters(cls, settings: Any, fit: FactorFit) -> P:
        """Return all but the per-user parameters, for `settings` and `fit`. Every worker calls this."""
        raise NotImplementedError

    def build_user_parameters(self, users: FittedUsers) -> U:
        """Return what scoring needs of `users`."""
        raise NotImplementedError

    def fold_in_histories(self, history: Histories, table_effect: Array) -> U:
        """Return the parameters of the U users with this `history` and (U, D) `table_effect`."""
        update = self._infer_users(history, table_effect)
        return self.build_user_parameters(
            FittedUsers(history, update.users.mean, update.users.variance, table_effect, update.sites)
        )

    def fold_in_users(self, users: UserBatch) -> P:
        """See `Trainable.fold_in_users`."""
        return replace(self.parameters, users=self._resolve_users(users))

    def get_embeddings(self, side: Literal["user", "item"]) -> Array:
        """See `Trainable.get_embeddings`. Distance is the RMS difference in affinity over the other side."""
        users, items = self.parameters.users.mean, self.parameters.factors.items.mean
        vectors, other_side = (users, items) if side == "user" else (items, users)
        design = other_side[:100_000].astype(np.float64)
        design[:, BIAS] = 1
        moments = (design.T @ design + np.eye(design.shape[1])) / (len(design) + 1)
        return vectors @ np.linalg.cholesky(moments).astype(np.float32)

    def apply_item_features(self, features: Array, is_unseen: Array) -> P:
        """See `Trainable.apply_item_features`. An item with no review gets its prior."""
        factors = self.parameters.factors
        items = convert_arrays(factors.items, np.copy)
        items.mean[is_unseen] = factors.compute_unreviewed_means(features[is_unseen])
        items.covariance[is_unseen] = np.diag(factors.item_prior.variance)
        return self._replace_items(items)

    def apply_history_change(self, change: HistoryChange) -> P:
        """See `Trainable.apply_history_change`. Replaced reviews leave their items, and new ones join."""
        factors, item_indices = self.parameters.factors, np.unique(change.after.item[change.added])
        corrections = change.select_users(change.before.select_rows(change.removed).lengths > 0)
        removed = self._sum_messages(item_indices, corrections.row, corrections.before, corrections.removed)
        cavity = ItemCavity(self._select_items(item_indices), removed, factors.item_prior.variance)
        mean, covariance = factors.items.mean.copy(), factors.items.covariance.copy()
        for _ in range(self.likelihood_type.item_update_steps):
            model = self.replace_parameters(self._replace_items(replace(factors.items, mean=mean)))
            added = model._sum_messages(item_indices, change.row, change.after, change.added)
            updated = cavity.apply_messages(added, mean[item_indices])
            mean[item_indices], covariance[item_indices] = updated.mean, updated.covariance
        return self._replace_items(GaussianPosterior(mean, covariance))

    @cached_property
    def _item_means(self) -> Array:
        """(I + 1, D), so that index -1 selects an unknown item."""
        factors = self.parameters.factors
        return np.vstack([factors.items.mean, factors.item_prior.intercept], dtype=np.float32)

    def _resolve_users(self, users: UserBatch) -> U:
        """Look up the users' parameters, and fold in those whose history has changed."""
        parameters = self.parameters
        resolved = convert_arrays(
            parameters.users, lambda array: take_rows(array, users.row).astype(np.float64)
        )
        if (is_cold_start := (users.row < 0) & ~users.is_changed).any():
            _assign_rows(resolved, is_cold_start, parameters.cold_start_user)
        if len(changed := users.is_changed.nonzero()[0]):
            folded_in = self.fold_in_histories(
                users.history.select_users(changed), resolved.table_effect[changed]
            )
            _assign_rows(resolved, changed, folded_in)
        return resolved

    def _infer_users(self, history: Histories, table_effect: Array) -> UserUpdate[Array]:
        """Alternate updates of users and sites, with the items held fixed."""
        factors, likelihood = self.parameters.factors, self.parameters.likelihood
        matrix, item_indices = InteractionMatrix.from_histories_compacted(history)
        items = self._select_items(item_indices)
        cooccurrence = compute_user_cooccurrence(history, factors.item_cooccurrence)
        features = build_history_features(history.lengths, cooccurrence, factors.user_feature_origin)
        prior_mean = factors.user_prior.apply_history_features(features) + table_effect
        sites = likelihood.create_sites(history, prior_mean, self.shape, self.settings)
        for _ in range(likelihood.fold_in_steps if len(item_indices) else 1):
            update = update_users(matrix, items, sites, prior_mean, factors.user_prior.variance)
            sites, _ = likelihood.update_sites(update, self.settings, items_include_reviews=False)
        return replace(update, sites=sites)

    def _sum_messages(self, items: Array, users: Array, history: Histories, mask: Array) -> ItemMessages:
        """Sum the messages to the sorted `items` from the reviews in `mask`. `users` index each history."""
        shape = len(items), *self.parameters.factors.items.covariance.shape[1:]
        messages = ItemMessages(np.zeros(shape), np.zeros(shape), np.zeros(shape[:2]))
        for start, stop in split_segments(history.offsets, _REVIEWS_PER_BATCH, 1):
            batch = history.slice_users(start, stop)
            batch_mask = mask[history.offsets[start] : history.offsets[stop]]
            update = self._infer_users(
                batch, take_rows(self.parameters.users.table_effect, users[start:stop])
            )
            messages.add_reviews(update, batch_mask, items.searchsorted(batch.item[batch_mask]))
        return messages

    def _select_items(self, item_indices: Array) -> GaussianPosterior[Array]:
        items = self.parameters.factors.items
        return GaussianPosterior(
            *(array[item_indices].astype(np.float64) for array in (items.mean, items.covariance))
        )

    def _replace_items(self, items: GaussianPosterior[Array]) -> P:
        return replace(self.parameters, factors=replace(self.parameters.factors, items=items))


def _assign_rows(target: UserParameters, rows: Array, source: UserParameters) -> None:
    values = source.to_arrays()
    for key, array in target.to_arrays().items():
        array[rows] = values[key]
