"""Items that are predicted to be disliked are ranked behind the others."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from engine import read_reviews
from engine.inference.query import Query, RankQuery
from engine.inference.scoring import DISLIKE_FACTOR
from tests.planted import train_quickly

ITEM_COUNT, POPULAR_COUNT, MIDDLE = 300, 60, 5.5
ITEMS = pd.DataFrame({"item": [f"a{n}" for n in range(ITEM_COUNT)], "region": list("wxyz") * 75})
USERS = [None, *(f"u{n}" for n in range(30))]


@cache
def train_airline_model(name="hybrid"):
    """Ratings are polarised on 1 to 10, and mostly bad for the popular items. Every tenth user likes all."""
    rng, user = np.random.default_rng(0), np.arange(2000).repeat(8)
    is_popular = rng.random(len(user)) < 0.8
    item = rng.integers(
        np.where(is_popular, 0, POPULAR_COUNT), np.where(is_popular, POPULAR_COUNT, ITEM_COUNT)
    )
    is_liked = rng.random(len(user)) < np.where(user % 10 == 0, 0.97, np.where(is_popular, 0.2, 0.85))
    overall = np.where(is_liked, rng.integers(7, 11, len(user)), rng.choice([1, 1, 1, 2, 3], len(user)))
    criteria = {
        criterion: (overall / 2 + rng.normal(0, 0.7, len(user))).round().clip(1, 5)
        for criterion in ("seat", "crew")
    }
    reviews = pd.DataFrame({"user": user, "item": item, "overall": overall, **criteria})
    reviews = reviews.assign(user="u" + reviews.user.astype(str), item="a" + reviews.item.astype(str))
    return train_quickly(read_reviews(reviews, items=ITEMS), name, short=False)


@pytest.mark.parametrize("name", ["hybrid", "bias"])
def test_popular_disliked_items_do_not_crowd_out_the_other_candidates(name):
    model = train_airline_model(name)
    assert (model.predict("new", ITEMS.item[:POPULAR_COUNT]).stars < MIDDLE).all()
    recommended, exhaustive = model.recommend(), model.recommend(k=ITEM_COUNT)
    assert (recommended.stars > MIDDLE).all()
    assert recommended.item.tolist() == exhaustive.item[:10].tolist()
    assert exhaustive.score.is_monotonic_decreasing
    assert (exhaustive.stars < MIDDLE).is_monotonic_increasing


@given(
    user=st.sampled_from(USERS),
    query=st.fixed_dictionaries(
        {"k": st.integers(1, 12)},
        optional={
            "filter": st.just({"region": ["w", "x", "y"]}),
            "fill": st.booleans(),
            "weights": st.just({"seat": 3}),
            "max_per": st.just({"region": 4}),
            "only": st.just(ITEMS.item[:200].tolist()),
            "exclude": st.just(["a70", "a71"]),
            "boost": st.just({"a0": 0.5}),
        },
    ),
)
def test_no_disliked_item_is_recommended_while_enough_others_are_eligible(user, query):
    recommended = train_airline_model().recommend(user, **query)
    assert len(recommended) == query["k"] and recommended.item.is_unique
    assert (recommended.stars > MIDDLE).all() and recommended.score.is_monotonic_decreasing
    assert set(recommended.item) <= set(query.get("only", ITEMS.item)) - set(query.get("exclude", ()))


def test_a_widely_disliked_item_is_recommended_to_users_who_would_like_it():
    recommended = train_airline_model().recommend([f"u{n}" for n in range(0, 200, 10)])
    assert recommended.item.isin(ITEMS.item[:POPULAR_COUNT]).mean() > 0.5


def test_a_batch_with_additional_candidates_equals_single_calls():
    model = train_airline_model()
    assert_frame_equal(
        model.recommend(USERS[1:]),
        pd.concat([model.recommend(user) for user in USERS[1:]], ignore_index=True),
        atol=2e-6,
    )
    queries = [
        RankQuery(items=["z", "a1", "y"]),
        Query(k=3),
        Query(user="u10"),
        Query(user="u1", events=["a5"]),
    ]
    plans = [model.criteria_stage.plan_query(query) for query in queries]
    expected = np.concatenate([model.run_stages([plan]).item for plan in plans])
    assert model.run_stages(plans).item.tolist() == expected.tolist()


def test_rank_keeps_a_disliked_item_and_a_boost_exempts_it():
    model = train_airline_model()
    acceptable = model.recommend().item[9]
    ranked = model.rank(None, ["a0", acceptable])
    assert ranked.item.tolist() == [acceptable, "a0"]
    boosted = model.recommend(boost={"a0": 100})
    assert boosted.item[0] == "a0"
    assert boosted.score[0] == pytest.approx(100 * ranked.score[1] / DISLIKE_FACTOR, rel=1e-5)


def test_filters_take_precedence_and_ranking_by_rating_is_unchanged():
    model = train_airline_model()
    filled = model.recommend(only=["a0", "a101", "a102"], filter={"region": "w"}, fill=True)
    assert filled.item[0] == "a0"
    by_rating = model.recommend(k=ITEM_COUNT, rank_by="rating")
    assert by_rating.score.tolist() == pytest.approx(by_rating.overall.tolist(), rel=1e-5)
