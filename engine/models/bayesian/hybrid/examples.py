"""The training set of the readout: a sample of reviews with their leave-one-out signals."""

from typing import Any, NamedTuple

import numpy as np

from engine.core.arrays import Array, compute_offsets
from engine.core.threads import map_parallel
from engine.models.bayesian.factor_fit import FactorFit, FittedUserBlock
from engine.models.bayesian.hybrid.likelihood import compute_targets
from engine.models.bayesian.hybrid.signals import RatingStatistics, stack_signals, tally_reviews
from engine.models.bayesian.posterior import BIAS, TRAITS
from engine.models.bayesian.settings import BayesianStream
from engine.ops.interaction_matrix import InteractionMatrix
from engine.ops.sums import add_by_group

_MAX_EXAMPLES = 300_000
# Fractions of the examples that are given a cold-start user or item. Dense data has no such examples.
_COLD_USER_FRACTION, _COLD_ITEM_FRACTION = 0.03, 0.02
# The same, among users with one review. Even when left out, that review shapes its user's prior through the
# co-occurrence features, which a real cold-start user lacks.
_SINGLE_REVIEW_COLD_FRACTION = 0.9


class Examples(NamedTuple):
    """N reviews."""

    signals: Array  # (N, S)
    ratings: Array  # (N, 1 + C)
    users: Array  # (N,) indices that distinguish the users
    items: Array  # (N,)
    is_cold_start: Array  # (N,) whether the signals were replaced by those of an unknown user or item


class _BlockSample(NamedTuple):
    """N reviews of one block."""

    block: FittedUserBlock
    reviews: Array  # (N,) indices into the block
    users: Array  # (N,) indices into the block
    user_tallies: Array  # (N, 2M) of the user's other reviews
    item_contributions: Array  # (N, 2M) what the review adds to its item's tallies


def sample_examples(settings: Any, fit: FactorFit) -> tuple[Examples, RatingStatistics]:
    """Return a sample of all workers' reviews and the rating statistics, for `settings` and `fit`."""
    context, communicator, shape = fit.context, fit.context.communicator, fit.context.shape
    fraction, item_bias = _MAX_EXAMPLES / communicator.sum(len(context.rows)).item(), fit.factors.items.bias

    def tally_block(index: int) -> tuple[_BlockSample, Array, Array]:
        """Return the sample, the (2M,) sum of the users' tallies, and each review's tally for its item."""
        block = fit.blocks[index]
        matrix, target = (
            InteractionMatrix.from_histories(block.history),
            compute_targets(block.history, shape, settings),
        )
        for_users = tally_reviews(block.history, target - item_bias[matrix.item], shape)
        for_items = tally_reviews(block.history, target - block.reviewer_bias, shape)
        user_tallies = matrix.sum_by_user(for_users)
        rng = context.create_worker_rng(BayesianStream.EXAMPLE_SAMPLE, index)
        reviews = np.flatnonzero(rng.random(len(target)) < fraction)
        users = matrix.user[reviews]
        sample = _BlockSample(
            block, reviews, users, user_tallies[users] - for_users[reviews], for_items[reviews]
        )
        return sample, user_tallies.sum(0, np.float64), for_items

    width = tally_reviews(
        context.rows.to_histories().select_users(np.zeros(0, np.int64)), np.zeros(0), shape
    ).shape[1]
    samples, user_total, item_tallies = [], np.zeros(width), np.zeros((shape.item_count, width), np.float32)
    for sample, block_total, for_items in map_parallel(tally_block, range(len(fit.blocks))):
        samples.append(sample)
        user_total += block_total
        add_by_group(item_tallies, sample.block.history.item, for_items)
    item_tallies = communicator.sum(item_tallies).astype(np.float32)
    totals = communicator.sum(user_total), item_tallies.sum(0, np.float64)
    statistics = RatingStatistics(item_tallies, *map(_compute_feature_means, totals))

    unreviewed_means = fit.factors.compute_unreviewed_means(context.item_features)
    local = [_build_examples(fit, statistics, unreviewed_means, *entry) for entry in enumerate(samples)]
    parts = [part for worker_parts in communicator.all_gather(local) for part in worker_parts]
    starts = compute_offsets([part.users.max(initial=-1) + 1 for part in parts])
    parts = [part._replace(users=part.users + start) for part, start in zip(parts, starts, strict=False)]
    return Examples(*map(np.concatenate, zip(*parts, strict=True))), statistics


def _compute_feature_means(tally: Array) -> Array:
    sums, counts = np.split(tally, 2)
    return (sums / counts.clip(min=1)).astype(np.float32)


def _build_examples(
    fit: FactorFit, statistics: RatingStatistics, unreviewed_means: Array, index: int, sample: _BlockSample
) -> Examples:
    """Compute the signals of the sample from block `index`, with some replaced by cold-start ones."""
    block, users, items = sample.block, sample.users, sample.block.history.item[sample.reviews]
    draw = fit.context.create_worker_rng(BayesianStream.COLD_START_EXAMPLES, index).random(len(users))
    is_cold_user, is_cold_item = draw < _COLD_USER_FRACTION, draw > 1 - _COLD_ITEM_FRACTION
    is_cold_start = is_cold_user | is_cold_item
    is_cold_user |= (block.history.lengths[users] == 1) & (draw < _SINGLE_REVIEW_COLD_FRACTION)

    affinity, _, user_bias, item_bias = (column[sample.reviews] for column in block.leave_one_out)
    user_tallies, item_tallies = (
        sample.user_tallies,
        statistics.item_tallies[items] - sample.item_contributions,
    )
    cold_users = fit.factors.user_prior.intercept, fit.factors.items.mean[items[is_cold_user]]
    cold_items = unreviewed_means[items[is_cold_item]], block.mean[users[is_cold_item]]
    for mask, bias, tallies, (prior_mean, other_side) in (
        (is_cold_user, user_bias, user_tallies, cold_users),
        (is_cold_item, item_bias, item_tallies, cold_items),
    ):
        tallies[mask], bias[mask] = 0, prior_mean[..., BIAS]
        affinity[mask] = (other_side * prior_mean)[:, TRAITS].sum(1) + (user_bias + item_bias)[mask]
    summaries = statistics.summarise_users(user_tallies), statistics.summarise_items(item_tallies)
    signals = stack_signals(affinity, (user_bias, item_bias), summaries)
    return Examples(signals, block.history.values[sample.reviews], users, items, is_cold_start)
