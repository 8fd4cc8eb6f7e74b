"""The ranker's kernels and hand-derived gradients, against dense NumPy and autograd references."""

from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import softmax

from engine.core.arrays import compute_offsets
from engine.retrieval.base import RetrievalRequest
from engine.retrieval.ranker import blend, kernels, network, sparse_table
from engine.retrieval.ranker.attributes import compute_attributes
from engine.retrieval.ranker.examples import Examples
from engine.retrieval.ranker.features import (
    CONTEXT_FEATURES,
    GRAPHS,
    TASTE_EMBEDDINGS,
    WEIGHTINGS,
    FeatureGroup,
    FeatureSet,
    Table,
    Weighting,
)
from engine.retrieval.ranker.history import WeightedHistories, compute_blend_basis
from engine.retrieval.ranker.parameters import (
    Blend,
    HistoryEncoding,
    ItemContent,
    ItemEmbeddings,
    ItemGraphs,
    ItemStatistics,
    Network,
    RankerParameters,
)
from engine.retrieval.ranker.scorer import Scorer
from engine.retrieval.ranker.sparse_table import SparseTable

ITEM_COUNT, TAG_COUNT, UNIT_COUNT = 30, 6, 3
FEATURES = FeatureSet.from_names(
    ["popularity.distance", "cohesion", "is_new", "number.price.distance"]
    + [FeatureGroup(table, weighting).name for table in Table for weighting in WEIGHTINGS[:4]]
)


def create_random_parameters(rng):
    def create_table(row_count, column_count):
        shape = row_count, column_count
        return SparseTable.from_matrix(
            sparse.csr_array(rng.uniform(-0.3, 1, shape) * (rng.random(shape) < 0.4))
        )

    def create_weights(names, size):
        return {name: rng.normal(0, 0.05, size).astype(np.float32) for name in names}

    item_tags = create_table(ITEM_COUNT, TAG_COUNT)
    return RankerParameters(
        HistoryEncoding(np.zeros(0)),
        ItemStatistics({"popularity": rng.integers(5, size=ITEM_COUNT)}, cohesion=rng.random(ITEM_COUNT)),
        ItemGraphs(**{field.name: create_table(ITEM_COUNT, ITEM_COUNT) for field in fields(ItemGraphs)}),
        ItemEmbeddings(**{field.name: rng.normal(size=(ITEM_COUNT, 5)) for field in fields(ItemEmbeddings)}),
        Blend(
            create_weights(FEATURES.names, 4), {group.name: rng.random(1) for group in FEATURES.graph_groups}
        ),
        content=ItemContent(
            item_tags, create_table(TAG_COUNT, ITEM_COUNT), {"price": rng.random(ITEM_COUNT)}, {}
        ),
        network=Network(
            create_weights(FEATURES.names, UNIT_COUNT),
            create_weights(CONTEXT_FEATURES, UNIT_COUNT),
            create_weights([group.name for group in FEATURES.groups], UNIT_COUNT),
            *rng.normal(size=(2, UNIT_COUNT)).astype(np.float32),
        ),
    )


def create_random_histories(rng, lengths):
    items = np.concatenate([rng.permutation(ITEM_COUNT)[:length] for length in lengths])
    shape = len(items), len(WEIGHTINGS)
    weights = (rng.random(shape) * (rng.random(shape) < 0.7)).astype(np.float32)
    context = rng.random((len(lengths), len(CONTEXT_FEATURES)), np.float32)
    return WeightedHistories(compute_offsets(lengths), items, weights, context)


def to_dense(table, column_count):
    shape = len(table.offsets) - 1, column_count
    return sparse.csr_array((table.values, table.columns, table.offsets), shape).toarray()


def compute_reference_relations(parameters, group):
    """Return (I, I) what each history item contributes to each candidate's score."""
    item_tags = to_dense(parameters.content.item_tags, TAG_COUNT)
    if group.table == Table.TAGS:
        return item_tags @ item_tags.T
    if group.table not in GRAPHS:
        vectors = parameters.get_dense_tables()[group.table]
        damping = (parameters.statistics.popularity + 1) ** (-0.25 if group.table in TASTE_EMBEDDINGS else 0)
        return vectors @ vectors.T * damping[:, None] / damping
    rows = to_dense(parameters.get_sparse_tables()[group.table], ITEM_COUNT)
    if group.weighting == Weighting.CLOSEST:
        rows = rows**2
    if group.weighting == Weighting.EQUAL:
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return item_tags @ rows if group.table == Table.TAG_HOLDERS else rows


def compute_reference_features(parameters, history):
    """Return the (I,) values of each feature and the log scale of each group, by name."""
    features, log_scales = compute_attributes(parameters), {}
    for name in FEATURES.distance_attributes:
        values = features[name]
        distances = abs(values - values[history.items].mean()) if len(history.items) else 0 * values
        features[f"{name}.distance"] = distances
    for group in FEATURES.groups:
        scores = (
            history.get_weights(group.weighting)
            @ compute_reference_relations(parameters, group)[history.items]
        )
        scale = np.delete(scores, history.items).max(initial=1e-12)
        features[group.name] = (scores / scale).clip(-1 if group.table in GRAPHS else 0, 1)
        features[group.log_name] = np.log(features[group.name].clip(min=0) + group.log_offset)
        log_scales[group.name] = np.log(max(scale, 1e-5))
    return features, log_scales


def compute_reference_probabilities(parameters, history):
    features, log_scales = compute_reference_features(parameters, history)
    [basis], weights = compute_blend_basis(history.lengths, history.context), parameters.network
    logits = sum(basis @ parameters.blend.coefficients[name] * features[name] for name in FEATURES.names)
    if len(history.items):
        hidden = weights.hidden_biases + history.context[0] @ [
            weights.context_weights[name] for name in CONTEXT_FEATURES
        ]
        hidden += sum(log_scale * weights.scale_weights[name] for name, log_scale in log_scales.items())
        hidden = hidden + sum(
            np.outer(features[name], weights.feature_weights[name]) for name in FEATURES.names
        )
        logits = logits + hidden.clip(min=0) @ weights.output_weights
    probabilities = softmax(logits)
    probabilities[history.items[history.get_weights(Weighting.DISLIKED) > 0]] *= np.exp(-30)
    return probabilities


def test_the_kernels_match_a_dense_reference():
    rng = np.random.default_rng(0)
    parameters, histories = create_random_parameters(rng), create_random_histories(rng, [7, 0, 1, 12])
    scorer, extra_items = Scorer(parameters), rng.integers(ITEM_COUNT, size=(4, 5))
    candidates = scorer.compute_candidate_features(histories, extra_items)
    request = RetrievalRequest(ITEM_COUNT, np.zeros(ITEM_COUNT, np.float32), exclude_history=False)
    items, probabilities = scorer.retrieve_top_k(histories, request)
    for user in range(4):
        history = histories.select(np.array([user]))
        features, log_scales = compute_reference_features(parameters, history)
        listed_items = candidates.items[user][candidates.items[user] >= 0]
        assert sorted(listed_items[5:]) == sorted(set(range(ITEM_COUNT)) - set(history.items))
        expected = np.column_stack([features[name] for name in FEATURES.names])[listed_items]
        np.testing.assert_allclose(candidates.features[user, : len(listed_items)], expected, atol=1e-4)
        np.testing.assert_allclose(candidates.log_scales[user], list(log_scales.values()), atol=1e-4)
        expected = compute_reference_probabilities(parameters, history)[items[user]]
        np.testing.assert_allclose(probabilities[user], expected, rtol=1e-3)


def test_a_shortlist_holds_the_best_items_by_the_graphs():
    rng = np.random.default_rng(1)
    parameters = replace(create_random_parameters(rng), shortlist_size=np.array([8]))
    history = create_random_histories(rng, [5])
    features, _ = compute_reference_features(parameters, history)
    scores = sum(weight * features[name] for name, weight in parameters.blend.shortlist_weights.items())
    scores[history.items] = -np.inf
    [items] = Scorer(parameters).compute_candidate_features(history, np.zeros((1, 0), int)).items
    assert set(items[:8]) == set(np.argsort(-scores)[:8]) and len(set(items) - {-1}) == 11


@given(st.lists(st.sampled_from([0, 1e-310, 1, 1 + 1e-12, -3, 1e9]), max_size=40), st.integers(0, 45))
def test_selection_by_bisection_is_exact(keys, k):
    keys, indices = np.array(keys, np.float64), np.zeros(len(keys), np.uint32)
    selected = indices[: kernels._select_top_k(keys, -1.0, k, indices)]
    assert len(set(selected)) == len(selected)
    assert sorted(keys[selected], reverse=True) == sorted(keys[keys > -1], reverse=True)[:k]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.floats(0, 1))
def test_a_stored_table_equals_its_matrix_with_rows_sorted_by_magnitude(item_count, density):
    matrix = sparse.random_array(
        (item_count, item_count), density=density, format="csr", dtype=np.float32, rng=0
    )
    matrix.data -= 0.5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_table, "_SORT_BATCH_SIZE", 7)
        table = SparseTable(*SparseTable.from_matrix(matrix).to_csr_arrays(item_count))
    assert all((np.diff(abs(row)) <= 0).all() for row in np.split(table.values, table.offsets[1:-1]))
    np.testing.assert_array_equal(to_dense(table, item_count), matrix.toarray())


def test_the_network_gradients_match_autograd():
    rng = np.random.default_rng(0)
    features, context, logits = rng.normal(size=(5, 7, 3)), rng.normal(size=(5, 2)), rng.normal(size=(5, 7))
    inputs = network._Inputs(
        *map(torch.tensor, (features, context, logits, rng.dirichlet(np.ones(7), 5), rng.random(5)))
    )
    shapes = (3, 4), (2, 4), (4,), (4,)
    weights = network._Weights(
        *(torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in shapes)
    )
    loss = -inputs.weights @ (network._run_forward(weights, inputs)[1].log_softmax(1) * inputs.labels).sum(1)
    expected = torch.autograd.grad(loss, weights)
    with torch.no_grad():
        torch.testing.assert_close(tuple(network._compute_gradients(weights, inputs)), expected)


def test_the_blend_gradient_and_hessian_match_autograd():
    rng = np.random.default_rng(0)
    examples = Examples(
        features=rng.normal(size=(5, 7, 3)),
        logit_offsets=rng.normal(size=(5, 7)),
        labels=rng.dirichlet(np.ones(7), 5),
        weights=rng.random(5),
        history_lengths=np.arange(5),
        context=rng.random((5, len(CONTEXT_FEATURES))),
        log_scales=np.zeros((5, 0)),
    )
    basis = torch.tensor(compute_blend_basis(examples.history_lengths, examples.context)).double()

    def compute_loss(flat_coefficients):
        logits = torch.einsum(
            "emf,eb,bf->em", torch.tensor(examples.features), basis, flat_coefficients.view(4, 3)
        )
        log_probabilities = (logits + torch.tensor(examples.logit_offsets)).log_softmax(1)
        return -torch.tensor(examples.weights) @ (log_probabilities * torch.tensor(examples.labels)).sum(1)

    coefficients = torch.tensor(rng.normal(size=12))
    gradient, hessian = blend._compute_derivatives(examples, coefficients.numpy().reshape(4, 3))
    np.testing.assert_allclose(
        gradient, torch.autograd.functional.jacobian(compute_loss, coefficients), atol=1e-5
    )
    np.testing.assert_allclose(
        hessian, torch.autograd.functional.hessian(compute_loss, coefficients), atol=1e-5
    )
