"""The contract of every registered retriever, on events with no rating."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from engine import Recommender, update
from engine.data.user_batches import UserBatch
from engine.retrieval.base import RetrievalRequest
from engine.retrieval.registry import RETRIEVERS
from tests.planted import generate_planted_events, generate_planted_reviews, has_same_weights, train_quickly

every_retriever = pytest.mark.parametrize("name", RETRIEVERS)
personalized_retrievers = pytest.mark.parametrize(
    "name", [name for name, retriever in RETRIEVERS.items() if retriever.has_fold_in]
)
SMALL_EVENTS = generate_planted_events(60, 20)


@cache
def train_retriever(name):
    return train_quickly(generate_planted_events(), name, short=False)


def get_parity(ids):
    return ids.str[1:].astype(int) % 2


@personalized_retrievers
def test_recommendations_follow_similar_users(name):
    recommendations = train_retriever(name).recommend(train_retriever(name).users, k=3)
    assert (get_parity(recommendations.user) == get_parity(recommendations.item)).mean() > 0.75
    assert recommendations.overall.isna().all() and set(recommendations.user_status) == set(
        recommendations.item_status
    ) == {"known"}


@personalized_retrievers
def test_an_anonymous_users_events_need_no_retraining(name):
    for side in (0, 1):
        viewed = [f"i{n}" for n in range(side, 12, 2)]
        retrieved = train_retriever(name).recommend(events=viewed, k=5)
        assert set(get_parity(retrieved.item)) == {side} and not set(retrieved.item) & set(viewed)
        assert set(retrieved.user_status) == {"folded-in"}


@every_retriever
@given(
    rows=st.lists(st.integers(-1, 239), min_size=1, max_size=4),
    excluded=st.sets(st.integers(0, 39)),
    count=st.integers(1, 40),
    exclude_history=st.booleans(),
)
def test_any_request_gets_the_best_allowed_items_with_invariant_probabilities(
    name, rows, excluded, count, exclude_history
):
    bundle, prior = train_retriever(name).bundle, np.zeros(40, np.float32)
    users = UserBatch.from_stored(np.array(rows), bundle.history)
    all_items, all_probabilities = bundle.retriever.retrieve(
        users, RetrievalRequest(40, prior, exclude_history=False)
    )
    prior = np.where(np.isin(np.arange(40), list(excluded)), -np.inf, prior)
    items, probabilities = bundle.retriever.retrieve(users, RetrievalRequest(count, prior, exclude_history))
    assert items.shape == probabilities.shape == (len(rows), count)
    for n, (user_items, user_probabilities) in enumerate(zip(items, probabilities, strict=True)):
        history_items = set(users.history.slice_users(n, n + 1).item) if exclude_history else set()
        allowed, retrieved = set(range(40)) - excluded - history_items, user_items[user_items >= 0]
        assert set(retrieved) <= allowed and len(set(retrieved)) == len(retrieved) == min(count, len(allowed))
        expected = all_probabilities[n, all_items[n].argsort()]
        np.testing.assert_allclose(user_probabilities[user_items >= 0], expected[retrieved], rtol=1e-5)
        assert (expected > 0).all()
        assert (
            expected[list(allowed - set(retrieved))].max(initial=0)
            <= expected[retrieved].min(initial=np.inf) * 1.0001
        )


@every_retriever
def test_repeats_and_counts_raise_an_items_score(name):
    users = sorted(set(SMALL_EVENTS.user))
    once = pd.DataFrame({"user": users, "item": "once", "event": "view", "timestamp": 1.7e9})
    often = pd.concat([once.assign(item="often", timestamp=1.7e9 + n) for n in range(-7, 1)])
    counted = pd.concat([SMALL_EVENTS, once, once.assign(item="often", count=8)])
    for events in (pd.concat([SMALL_EVENTS, once, often]), counted):
        scores = (
            train_quickly(events, name, short=False).recommend(only=["once", "often"]).set_index("item").score
        )
        assert scores["often"] > 1.2 * scores["once"]


@every_retriever
def test_the_order_of_dated_rows_does_not_matter(name):
    assert has_same_weights(
        train_quickly(SMALL_EVENTS, name, seed=3),
        train_quickly(SMALL_EVENTS.sample(frac=1, random_state=0), name, seed=3),
    )


@every_retriever
@pytest.mark.parametrize(
    "events",
    [
        SMALL_EVENTS[["user", "item"]],
        SMALL_EVENTS[SMALL_EVENTS.user == "u0"],
        SMALL_EVENTS[SMALL_EVENTS.item == "i0"],
        SMALL_EVENTS.assign(user=""),
        SMALL_EVENTS[:1],
    ],
    ids=["pairs alone", "one user", "one item", "all anonymous", "one row"],
)
def test_degenerate_events_train_and_survive_a_round_trip(name, events, tmp_path):
    model = train_quickly(events, name, out=tmp_path)
    recommendations = Recommender.load(tmp_path).recommend(["new", "u0"], include_rated=True, explain=True)
    assert (
        len(recommendations) == 2 * min(10, events.item.nunique())
        and np.isfinite(recommendations.score).all()
    )
    assert_frame_equal(
        recommendations, model.recommend(["new", "u0"], include_rated=True, explain=True), check_exact=True
    )


@every_retriever
def test_any_retriever_works_under_a_rating_model(name):
    model = train_quickly(generate_planted_reviews().train, "bias", retriever=name, short=False)
    recommendations = model.recommend(["u1", "new"], weights={"food": 2})
    assert model.describe()["retriever"]["name"] == name and recommendations.overall.between(1, 5).all()
    assert_frame_equal(
        model.predict(recommendations),
        train_quickly(generate_planted_reviews().train, "bias", short=False).predict(recommendations),
    )


@every_retriever
def test_an_update_adds_users_items_and_kinds_and_a_replay_adds_nothing(name, tmp_path):
    train_retriever(name).save(tmp_path)
    items = ["i1", "i3", "i5", "i7", "opened"]
    new = pd.DataFrame({"user": "ana", "item": items, "event": "cart", "timestamp": 1.71e9})
    update(tmp_path, events=new)
    once = Recommender.load(tmp_path)
    assert set(once.recommend("ana", k=99).item) == set(once.items) - set(items)
    assert "opened" in set(once.recommend("u2", k=99).item)
    assert once.describe()["event_kinds"] == ["view", "purchase", "cart"]
    update(tmp_path, events=pd.concat([generate_planted_events(), new]))
    assert_frame_equal(
        Recommender.load(tmp_path).recommend(once.users), once.recommend(once.users), check_exact=True
    )
