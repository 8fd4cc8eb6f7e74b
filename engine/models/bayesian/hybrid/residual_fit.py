"""Fitting `ResidualNeighbours`. Its two weights are fitted on reviews that are held out of the factors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from engine.core.arrays import Array
from engine.core.tensors import to_tensor
from engine.core.threads import map_parallel
from engine.models.bayesian.cooccurrence import decompose_reviews
from engine.models.bayesian.factor_fit import FactorFit, FittedUserBlock
from engine.models.bayesian.hybrid.residual_neighbours import (
    RESIDUAL_PSEUDO_COUNT,
    ResidualNeighbours,
    compute_factor_affinity,
    normalise_rows,
)
from engine.models.bayesian.posterior import TRAITS
from engine.models.bayesian.settings import BayesianStream

_RANK_PER_TRAIT = 24
_MAX_TABLE_SIZE = 1e7  # items times rank
_HOLDOUT_FRACTION = 0.1
_MIN_SQUARED_T = 4.0  # a weight with a lower squared t-statistic is set to 0


def fit_residual_neighbours(fit: FactorFit) -> ResidualNeighbours:
    """Return the neighbourhood terms for the factors in `fit`."""
    context, blocks, item_mean = fit.context, fit.blocks, fit.factors.items.mean
    communicator, history, item_count = (
        context.communicator,
        context.rows.to_visitor_histories()[0],
        len(item_mean),
    )
    counts = communicator.sum(np.bincount(history.item, minlength=item_count))
    trait_count = item_mean[:, TRAITS].shape[1]
    rank = int(min(_RANK_PER_TRAIT * trait_count, _MAX_TABLE_SIZE / item_count + 2, item_count))
    basis = decompose_reviews(history, counts, rank, context)[0][:, 1:]  # the first component is popularity
    neutral = ResidualNeighbours.create_neutral(np.linalg.norm(basis, axis=1) / np.sqrt(counts.clip(min=1)))
    neighbours = replace(neutral, item_embeddings=normalise_rows(basis))

    def compute_item_residuals(residuals: Sequence[Array]) -> Array:
        total = torch.zeros(basis.shape, device=context.device)
        profiles = _map_blocks(neighbours.build_profiles, [block.history for block in blocks], residuals)
        for block, residual, profile in zip(blocks, residuals, profiles, strict=True):
            weights = to_tensor(residual.astype(np.float32), context.device)
            block.matrix.add_transposed_product(weights, to_tensor(profile.embeddings, context.device), total)
        sums = communicator.all_reduce(total).cpu().numpy()
        return (sums / (counts + RESIDUAL_PSEUDO_COUNT)[:, None]).astype(np.float32)

    def compute_holdout_moments(block: FittedUserBlock, residual: Array, mask: Array) -> Array:
        profiles = neighbours.build_profiles(block.history, residual * ~mask)
        terms = neighbours.compute_terms(profiles, block.history.user_index[mask], block.history.item[mask])
        rows = np.column_stack([*terms, residual[mask]])
        return rows.T @ rows

    masks = []
    for index, block in enumerate(blocks):
        rng = context.create_worker_rng(BayesianStream.NEIGHBOUR_HOLDOUT, index)
        masks.append(rng.random(len(block.history.item)) < _HOLDOUT_FRACTION)
    residuals = _compute_residuals(blocks, *fit.refit_without(masks))
    training_residuals = [residual * ~mask for residual, mask in zip(residuals, masks, strict=True)]
    neighbours = replace(neighbours, item_residuals=compute_item_residuals(training_residuals))
    moments = sum(_map_blocks(compute_holdout_moments, blocks, residuals, masks), np.zeros((3, 3)))
    holdout_count = communicator.sum(sum(map(np.count_nonzero, masks))).item()
    weights = _fit_term_weights(communicator.sum(moments), holdout_count)
    if not weights.any():
        return neutral
    residuals = _compute_residuals(blocks, item_mean, [block.mean for block in blocks])
    return replace(neighbours, item_residuals=compute_item_residuals(residuals), weights=weights)


def _map_blocks[T](function: Callable[..., T], *arguments: Sequence[Any]) -> Iterator[T]:
    return map_parallel(lambda row: function(*row), zip(*arguments, strict=True))


def _compute_residuals(blocks: list[FittedUserBlock], items: Array, users: list[Array]) -> list[Array]:
    """Return each block's (N,) residuals, given the means of the `items` and of each block's `users`."""

    def compute_block(block: FittedUserBlock, mean: Array) -> Array:
        return block.sites.target - compute_factor_affinity(
            mean, block.history.user_index, items, block.history.item
        )

    return list(_map_blocks(compute_block, blocks, users))


def _fit_term_weights(moments: Array, count: float) -> Array:
    """Return (2,) shrunken least-squares weights, from the Gram matrix of both terms and the residual."""
    inverse = np.linalg.inv(moments[:2, :2] + 1e-9 * np.eye(2))
    weights = (inverse @ moments[:2, 2]).clip(min=0)
    squared_t = weights**2 * count / (inverse.diagonal() * moments[2, 2] + 1e-30)
    return weights * (1 - _MIN_SQUARED_T / squared_t.clip(min=_MIN_SQUARED_T))
