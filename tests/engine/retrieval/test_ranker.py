"""The default retriever's recency, shortlist, EASE and fine embeddings."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.synthetic import generate_long_tailed_reviews
from engine import Recommender, read_reviews, update
from engine.core.communicator import Communicator
from engine.retrieval.ranker.ease import fit_sparse_ease
from engine.retrieval.ranker.settings import RankerSettings
from engine.training.base import TrainContext
from tests.planted import train_quickly


def test_recent_interactions_weigh_more_only_with_timestamps():
    rng = np.random.default_rng(0)
    day = np.arange(4000)
    # The popular items change every 1000 days, and the first ones have the highest total count.
    item = np.where(
        rng.random(4000) < np.where(day < 1000, 0.9, 0.6),
        day // 1000 * 3 + day % 3,
        rng.integers(40, size=4000),
    )
    reviews = pd.DataFrame({"user": day, "item": item, "overall": 4, "timestamp": day})
    assert set(train_quickly(reviews).recommend(k=3).item) == {"9", "10", "11"}
    assert set(train_quickly(read_reviews(reviews, time_col="")).recommend(k=3).item) == {"0", "1", "2"}


@cache
def train_large_model(shortlist_recall):
    """Return a model whose shortlist is a small fraction of its catalogue."""
    items = pd.DataFrame({"item": range(3000), "shelf": np.arange(3000) % 7})
    reviews = read_reviews(generate_long_tailed_reviews(40_000, 3000, 3000), items=items)
    return train_quickly(reviews, "bias", {"retriever.shortlist_recall": shortlist_recall})


@pytest.mark.parametrize("query", [{}, {"filter": {"shelf": 3}}, {"k": 200}, {"include_rated": True}])
@pytest.mark.parametrize(("shortlist_recall", "min_overlap"), [(0.99, 0.98), (0.97, 0.95)])
def test_a_shortlist_keeps_the_best_items_of_the_catalogue_and_their_scores(
    shortlist_recall, min_overlap, query
):
    """The shortlist is the smallest that reaches `shortlist_recall`, so the default 0.97 cannot give 0.98.

    The bound is below the setting by about four standard errors of a proportion of 1,510 items, since these
    users are not the sample that training measured, and their items are ranked by predicted rating too.
    """
    model = train_large_model(shortlist_recall)
    users = [*model.users[:150], "new"]
    assert model.bundle.retriever.parameters.shortlist_size <= 1024
    exhaustive, shortlisted = (
        model.recommend(users, min={"overall": 1}, **query),
        model.recommend(users, **query),
    )
    overlap = exhaustive.merge(shortlisted, on=["user", "item"])
    assert len(shortlisted) == len(exhaustive) and len(overlap) >= min_overlap * len(exhaustive)
    np.testing.assert_allclose(overlap.score_x, overlap.score_y, rtol=1e-5)


def test_k_items_are_returned_however_much_of_the_shortlist_is_excluded():
    excluded = train_large_model(0.97).recommend("2900", k=2900).item.tolist()
    assert len(train_large_model(0.97).recommend("2900", k=30, exclude=excluded)) == 30


def test_dropped_items_leave_k_recommendations_in_the_same_order(tmp_path):
    train_large_model(0.97).save(tmp_path)
    before = train_large_model(0.97).recommend("2900", k=3000).item
    update(tmp_path, drop_items=before[:1].tolist())
    assert Recommender.load(tmp_path).recommend("2900", k=5).item.tolist() == before[1:6].tolist()
    update(tmp_path, drop_items=before[1:1500].tolist(), force=True)
    assert len(Recommender.load(tmp_path).recommend("2900", k=10)) == 10


@pytest.mark.parametrize("block_size", [2000, 60])
def test_sparse_ease_matches_the_dense_regression(block_size):
    """The match is exact in one block, and approximate in several if the items form clusters."""
    rng, group = np.random.default_rng(0), np.arange(120) % 6
    interactions = rng.random((600, 120)) < np.where(np.arange(600)[:, None] % 6 == group, 0.4, 0.005)
    settings = RankerSettings(neighbours=120, ease_block=block_size, ease_ridge=2)
    context = TrainContext(None, None, Communicator())
    weights = fit_sparse_ease(sparse.csr_array(interactions), np.eye(6)[group], settings, context).toarray()
    counts = interactions.sum(0) + 1
    damped = interactions * interactions.sum(1, keepdims=True).clip(min=1) ** -0.2 * counts**-0.3
    inverse = np.linalg.inv(damped.T @ damped + 2 * (damped**2).sum(0).mean() * np.eye(120))
    expected = (np.eye(120) - inverse / inverse.diagonal()) * np.outer(counts**-0.3, counts**0.2)
    np.testing.assert_allclose(weights, expected, atol=1e-6 if block_size > 120 else 0.2 * expected.max())


def test_only_a_large_catalogue_gets_fine_embeddings_and_they_take_new_items(tmp_path):
    ranks = {0: 0, 16_000: 0, 41_000: 512, 100_000: 400, 200_000: 0}
    assert {count: RankerSettings().compute_fine_rank(count) for count in ranks} == ranks
    train_quickly(
        generate_long_tailed_reviews(20_000, 2000, 1200), "signals", {"rank": 4, "ease_block": 200}
    ).save(tmp_path)
    update(tmp_path, events=pd.DataFrame({"user": ["5"], "item": ["new"]}))
    model = Recommender.load(tmp_path)
    assert model.bundle.retriever.parameters.embeddings.fine_surroundings.shape == (1201, 18)
    assert model.recommend("500", explain=True).because.map(bool).tolist() == [True] * 10
