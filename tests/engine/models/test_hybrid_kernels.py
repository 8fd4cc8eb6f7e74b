"""The compiled kernels of `hybrid`, against plain NumPy references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine.models.bayesian.hybrid import kernels

OFFSETS = np.array([0, 3, 3, 4, 12])  # user 1 has no review
IS_REVIEWER = np.eye(4).repeat(np.diff(OFFSETS), axis=1)  # (users, reviews)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def pairs(rng):
    """A user table, user indices, an item table and item indices. The first item is unknown."""
    item_indices = np.append(-1, rng.integers(6, size=29))
    return rng.normal(size=(4, 19)), rng.integers(4, size=30), rng.normal(size=(6, 19)), item_indices


def test_dot_pairs(pairs):
    users, user_indices, items, item_indices = pairs
    expected = (users[user_indices] * items[item_indices]).sum(1) * (item_indices >= 0)
    assert_allclose(kernels.dot_pairs(*pairs), expected, atol=1e-5)


def test_add_pairs(pairs, rng):
    users, user_indices, items, item_indices = pairs
    amounts, direction = rng.normal(size=30), rng.normal(size=19)
    expected = users[user_indices] + items[item_indices] + np.outer(amounts, direction)
    assert_allclose(kernels.add_pairs(*pairs, amounts, direction), expected, atol=1e-5)


@pytest.mark.parametrize("pair_count", [0, 1, 64, 150])
def test_apply_output_layer(rng, pair_count):
    units, amounts = rng.normal(size=(pair_count, 9)), rng.normal(size=pair_count)
    direction, weight, bias = rng.normal(size=9), rng.normal(size=(5, 9)), rng.normal(size=(pair_count, 5))
    activations = units + np.outer(amounts, direction)
    activations[:, :-1] = activations[:, :-1].clip(min=0)
    logits = kernels.apply_output_layer(units, amounts, direction, weight, bias)
    assert_allclose(logits, activations @ weight.T + bias, atol=1e-5)
    last_alone = kernels.apply_output_layer(units[-1:], amounts[-1:], direction, weight, bias[-1:])
    assert_array_equal(last_alone, logits[-1:])


def test_sum_histories(rng):
    items, item_indices, weights = (
        rng.normal(size=(6, 19)),
        rng.integers(6, size=12),
        rng.normal(size=(2, 12)),
    )
    expected = (weights[:, None] * IS_REVIEWER) @ items[item_indices]
    assert_allclose(kernels.sum_histories(OFFSETS, items, item_indices, weights), expected, atol=1e-5)


def test_smooth_histories(rng):
    positions, values, bandwidths = rng.random(12), rng.normal(size=12), np.array([0.01, 0.5])
    user_indices, queries = np.array([3, 0, 1, 2, 3]), rng.random(5)
    distances = abs(queries[:, None, None] - positions)
    weights = IS_REVIEWER[user_indices, None] / (1 + distances / bandwidths[:, None]) ** 2
    result = kernels.smooth_histories(OFFSETS, positions, values, user_indices, queries, bandwidths)
    assert_allclose(result, [weights @ values, weights.sum(2)])
