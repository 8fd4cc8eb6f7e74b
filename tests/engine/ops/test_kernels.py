"""The compiled and torch operations, against NumPy and SciPy references."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from engine.ops import torch_interaction_matrix
from engine.ops.gram import BlockGram
from engine.ops.inverse import invert_positive_definite
from engine.ops.small_systems import solve_batched
from engine.ops.sums import add_outer_products, add_weighted_segments, sum_by_group

deterministic = settings(max_examples=25, derandomize=True, deadline=None)


@deterministic
@given(st.integers(1, 40), st.integers(1, 30), st.integers(0, 40), st.floats(0, 1))
def test_gram_blocks_match_the_full_product(item_count, user_count, cached_count, density):
    matrix = sparse.random_array(
        (user_count, item_count), density=density, format="csr", dtype=np.float32, rng=0
    )
    expected, rng = (matrix.T @ matrix).toarray(), np.random.default_rng(cached_count)
    gram = BlockGram(matrix, matrix.T.tocsr(), rng.permutation(item_count)[:cached_count])
    for size in (item_count // 2, item_count):
        items = rng.permutation(item_count)[:size]
        np.testing.assert_allclose(gram.compute_block(items), expected[np.ix_(items, items)], rtol=1e-5)


@deterministic
@given(st.integers(0, 40), st.integers(1, 9), st.integers(0, 4))
def test_sums_by_group_match_products_with_the_membership_matrix(row_count, group_count, width):
    rng = np.random.default_rng(0)
    groups, values = rng.integers(group_count, size=row_count), rng.normal(size=(row_count, width))
    membership, totals = np.eye(group_count)[groups], np.ones((group_count, width, 2))
    np.testing.assert_allclose(sum_by_group(groups, values, group_count), membership.T @ values)
    add_outer_products(totals, groups, values, right := rng.normal(size=(row_count, 2)))
    np.testing.assert_allclose(totals, 1 + np.einsum("ng,nd,nk->gdk", membership, values, right))


def test_weighted_segment_sums_match_a_sparse_product():
    rng = np.random.default_rng(0)
    matrix, table = sparse.random_array((9, 6), density=0.3, format="csr", rng=0), rng.normal(size=(6, 2))
    groups, totals = rng.integers(4, size=9), np.ones((4, 2))
    add_weighted_segments(totals, groups, matrix.indptr, matrix.indices, matrix.data, table)
    np.testing.assert_allclose(totals, 1 + np.eye(4)[groups].T @ (matrix @ table))


@deterministic
@given(st.integers(1, 40), st.integers(0, 30), st.floats(0, 1))
def test_weighted_sums_in_torch_match_scipy(item_count, user_count, density):
    rng, shape = np.random.default_rng(0), (user_count, item_count)
    reference = sparse.csr_array(rng.random(shape, np.float32) * (rng.random(shape) < density))
    users, items = (torch.tensor(rng.random((count, 5), np.float32)) for count in shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_interaction_matrix, "_ITEMS_IN_CACHE", 7)
        matrix = torch_interaction_matrix.TorchInteractionMatrix(reference.indptr, reference.indices, "cpu")
    weights, totals = torch.tensor(reference.data), items.clone()
    matrix.add_transposed_product(weights, users, totals)
    np.testing.assert_allclose(totals, items.numpy() + reference.T @ users.numpy(), rtol=1e-5)
    np.testing.assert_allclose(matrix.multiply(weights, items), reference @ items.numpy(), rtol=1e-5)
    expected_dots = (users @ items.T).numpy()[reference.nonzero()]
    np.testing.assert_allclose(matrix.compute_dot_products(users, items), expected_dots, rtol=1e-5)


@deterministic
@given(st.sampled_from([0, 1, 63, 130, 2049]), st.integers(1, 13))
def test_batched_solutions_match_lapack(count, size):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(count, size, size))
    matrices = factors @ factors.transpose(0, 2, 1) + np.eye(size)
    for right_sides in (np.eye(size)[None], rng.normal(size=(count, size, 1))):
        solutions = solve_batched(torch, torch.tensor(matrices).float(), torch.tensor(right_sides).float())
        np.testing.assert_allclose(solutions, np.linalg.solve(matrices, right_sides), atol=1e-4)


def test_the_cholesky_inverse_matches_numpy():
    factor = np.random.default_rng(0).random((50, 20), np.float32)
    expected = np.triu(np.linalg.inv(factor.T @ factor))
    np.testing.assert_allclose(invert_positive_definite(factor.T @ factor, "cpu"), expected, atol=1e-4)
