"""The sparse operations, against dense NumPy references."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from engine.core.communicator import Communicator
from engine.ops.sparse import normalize_rows, scale_matrix
from engine.ops.svd import compute_randomized_svd
from engine.ops.top_k import find_nearest_neighbours, multiply_top_k, prune_rows

deterministic = settings(max_examples=25, derandomize=True, deadline=None)


@deterministic
@given(st.integers(1, 40), st.integers(1, 30), st.integers(1, 50), st.floats(0, 1), st.booleans())
def test_pruning_keeps_the_largest_positive_off_diagonal_entries(item_count, user_count, k, density, signed):
    matrix = sparse.random_array(
        (user_count, item_count), density=density, format="csr", dtype=np.float32, rng=0
    )
    if signed:  # partial sums cancel exactly
        matrix.data = np.sign(matrix.data - 0.5)
    expected = (matrix.T @ matrix).toarray().clip(min=0)
    np.fill_diagonal(expected, 0)
    for pruned in (
        multiply_top_k(matrix.T.tocsr(), matrix, k, Communicator()).toarray(),
        prune_rows((matrix.T @ matrix).tocsr(), np.arange(item_count), k).toarray(),
    ):
        np.testing.assert_allclose(pruned, expected * (pruned > 0), rtol=1e-5)
        np.testing.assert_allclose(np.sort(pruned)[:, -k:], np.sort(expected)[:, -k:], rtol=1e-5)
        assert (np.count_nonzero(pruned, 1) <= k).all()


def test_nearest_neighbours_have_the_largest_scaled_dot_products():
    rng = np.random.default_rng(0)
    dense, scales = rng.normal(size=(50, 30)).astype(np.float32), rng.random(30)
    neighbours, similarities = find_nearest_neighbours(
        sparse.csr_array(dense), 4, scales, rng, Communicator()
    )
    products = (dense * scales).T @ (dense * scales) * (1 - np.eye(30))
    np.testing.assert_array_equal(np.sort(neighbours), np.sort(np.argsort(-products)[:, :4]))
    np.testing.assert_allclose(similarities, np.take_along_axis(products, neighbours, 1), rtol=1e-4)


def test_randomized_svd_recovers_a_low_rank_matrix():
    rng = np.random.default_rng(0)
    dense = (rng.random((50, 3)) @ rng.random((3, 30))).astype(np.float32)
    vectors, squared_values = compute_randomized_svd(sparse.csr_array(dense), 3, rng, Communicator(), "cpu")
    np.testing.assert_allclose(squared_values, np.linalg.svd(dense)[1][:3] ** 2, rtol=1e-2)
    np.testing.assert_allclose(dense @ vectors @ vectors.T, dense, atol=1e-2)


def test_scaling_and_normalization_match_dense_broadcasting():
    rng = np.random.default_rng(0)
    dense, row_scales, column_scales = np.triu(rng.normal(size=(5, 7))), rng.random(5), rng.random(7)
    scaled = scale_matrix(sparse.csr_array(dense), row_scales, column_scales)
    expected = dense * np.outer(row_scales, column_scales)
    np.testing.assert_allclose(scaled.toarray(), expected, rtol=1e-5)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(normalize_rows(scaled).toarray(), expected, rtol=1e-5)
