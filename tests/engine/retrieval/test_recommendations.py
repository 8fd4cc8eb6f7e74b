"""What the default retriever learns from order, ratings, event kinds and the item table."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from benchmarks.common import compute_next_item_metrics
from benchmarks.synthetic import generate_sequences
from engine import Recommender, evaluate, read_reviews, update
from tests.planted import train_quickly

GROUP_COUNT, GROUP_SIZE = 10, 24
ITEMS = pd.DataFrame({"item": range(GROUP_COUNT * GROUP_SIZE)}).assign(
    city=lambda items: "c" + (items.item % GROUP_COUNT).astype(str),
    price=lambda items: 50.0 + 10 * (items.item // GROUP_COUNT),
)


def get_group(items):
    return items.astype(int) % GROUP_COUNT


def sample_items(rng, groups):
    """Return one item from each of the `groups`, skewed towards the first few."""
    return groups + GROUP_COUNT * (GROUP_SIZE * rng.random(len(groups)) ** 2).astype(int)


@cache
def generate_trips():
    """Return reviews in which each user mostly visits one city."""
    rng, user = np.random.default_rng(0), np.arange(900).repeat(4)
    groups = np.where(
        rng.random(len(user)) < 0.7, user % GROUP_COUNT, rng.integers(GROUP_COUNT, size=len(user))
    )
    return pd.DataFrame(
        {"user": user, "item": sample_items(rng, groups), "overall": rng.integers(1, 6, len(user))}
    )


@cache
def train_hotel_model():
    return train_quickly(read_reviews(generate_trips(), items=ITEMS), "hybrid")


@pytest.mark.parametrize("numbered", ["to a common end", "from a common start"])
def test_in_dense_histories_the_next_item_follows_from_the_last_few(numbered):
    table = generate_sequences(250, 500, 165)
    table = table[table.time >= table.user.astype(int) % 100]  # of many lengths
    seen, last = table[table.time < 164], table[table.time == 164]
    if numbered == "from a common start":
        seen = seen.assign(time=seen.groupby("user").cumcount())
    ordered = train_quickly(seen, "signals", {"examples": 3000})
    unordered = train_quickly(read_reviews(seen, time_col=""), "signals", {"examples": 500})
    with_order, without_order = (
        compute_next_item_metrics(model.recommend(model.users), last) for model in (ordered, unordered)
    )
    assert with_order["recall"] > 0.3 and with_order["ndcg"] > 2.5 * without_order["ndcg"]


def test_a_new_users_short_history_counts_though_every_training_history_is_long():
    rng, user = np.random.default_rng(0), np.arange(300).repeat(120)
    tastes = rng.integers(GROUP_COUNT, size=(300, 2))[user, rng.integers(2, size=len(user))]
    groups = np.where(rng.random(len(user)) < 0.4, tastes, rng.integers(GROUP_COUNT, size=len(user)))
    model = train_quickly(
        pd.DataFrame({"user": user, "item": sample_items(rng, groups), "overall": 4 + user % 2})
    )
    for genre in range(3):
        ratings = [{"item": genre + GROUP_COUNT * n, "overall": 5} for n in range(12, 17)]
        assert (get_group(model.recommend(ratings=ratings).item) == genre).sum() >= 5


def test_it_learns_that_a_low_rating_lowers_similar_items():
    rng, user = np.random.default_rng(0), np.arange(2500)
    first, is_satisfied = rng.integers(GROUP_COUNT, size=len(user)), rng.random(len(user)) < 0.6
    second = np.where(is_satisfied, first, (first + rng.integers(1, GROUP_COUNT, len(user))) % GROUP_COUNT)
    day = rng.integers(1000, size=len(user))
    visits = [
        {"item": sample_items(rng, first), "overall": np.where(is_satisfied, 5, 1), "timestamp": day},
        {"item": sample_items(rng, second), "overall": 4, "timestamp": day + 1},
    ]
    model = train_quickly(pd.concat(pd.DataFrame({"user": user, **visit}) for visit in visits))
    hated, loved = (model.recommend(ratings=[{"item": 3, "overall": n}]).item for n in (1, 5))
    assert (get_group(loved) == 3).sum() >= 8 and (get_group(hated) == 3).sum() <= 1


def test_a_disliked_item_is_never_cited_or_promoted():
    ratings = [{"item": 0, "overall": 1}, {"item": 10, "overall": 2}, {"item": 20, "overall": 5}]
    recommended = train_hotel_model().recommend(
        ratings=ratings, k=len(ITEMS), include_rated=True, explain=True
    )
    assert set(recommended.because.explode().dropna()) == {"20"}
    assert set(recommended.item[-2:]) == {"0", "10"}


def test_liked_items_are_not_cited_for_what_a_low_rating_brought():
    liked = [{"item": item, "overall": 5} for item in (1, 2)]
    recommended = train_hotel_model().recommend(
        ratings=[*liked, {"item": 3, "overall": 1}], k=30, explain=True
    )
    is_from_low_rating = get_group(recommended.item) == 3
    assert is_from_low_rating.sum() >= 5
    assert not recommended.because[is_from_low_rating].map(len).any()
    for row in recommended[get_group(recommended.item).isin([1, 2])].itertuples():
        assert row.because == [str(int(row.item) % GROUP_COUNT)]


def test_a_rating_that_raises_every_item_alike_is_not_cited():
    model, ratings = (
        train_quickly(generate_trips(), "bias", retriever="popular"),
        [{"item": 239, "overall": 5}],
    )
    recommended = model.recommend(ratings=ratings, rank_by="rating", explain=True)
    assert (recommended.overall > model.predict("new", recommended.item).overall + 0.05).all()
    assert not recommended.because.map(len).any()


def test_similar_items_share_a_city_and_are_near_in_price():
    similar = pd.concat(train_hotel_model().similar(n, k=5).assign(query_item=n) for n in range(100, 130))
    assert (get_group(similar.item) == get_group(similar.query_item)).mean() > 0.9
    assert (similar.item.astype(int) - similar.query_item).abs().mean() < 55  # 60 for any of its city


def test_a_new_item_is_retrieved_by_its_columns_with_no_retraining(tmp_path):
    train_hotel_model().save(tmp_path)
    opened = pd.DataFrame({"item": ["near", "far"], "city": ["c3", "c4"], "price": 100.0})
    update(tmp_path, items=pd.concat([ITEMS.astype({"item": str}), opened]))
    model = Recommender.load(tmp_path)
    ratings = [{"item": item, "overall": 5} for item in (3, 13, 53)]
    rank = model.recommend(ratings=ratings, k=len(model.items)).set_index("item")["rank"]
    assert rank["near"] <= 40 and rank["far"] > 2 * rank["near"]
    assert set(get_group(model.similar("near", k=5).item)) == {3}


def test_unseen_items_are_retrieved_under_the_item_split():
    options = {"split": "items", "folds": 4, "k": 30, "workers": 1}
    recall = (
        evaluate(read_reviews(generate_trips(), items=ITEMS), ["signals", "popular"], **options)
        .table()
        .recall
    )
    assert recall["signals"] > 0.25 and recall["popular"] == 0


def test_a_purchase_outweighs_a_view():
    rng, user = np.random.default_rng(0), np.arange(1500)
    bought = {
        "user": user.repeat(3),
        "item": sample_items(rng, user.repeat(3) % GROUP_COUNT),
        "event": "purchase",
    }
    browsed = rng.integers(GROUP_COUNT, size=len(user) * 3).repeat(3)
    viewed = {"user": user.repeat(9), "item": sample_items(rng, browsed), "event": "view"}
    model = train_quickly(pd.concat(map(pd.DataFrame, (bought, viewed))), "signals")
    for purchase, view in ((51, 52), (52, 51)):
        events = [{"item": purchase, "kind": "purchase"}, {"item": view, "kind": "view"}]
        assert (get_group(model.recommend(events=events).item) == purchase % GROUP_COUNT).sum() >= 6


def test_random_timestamps_select_no_transition_features():
    rng = np.random.default_rng(0)
    model = train_quickly(generate_trips().assign(timestamp=rng.permutation(len(generate_trips()))))
    parameters = model.bundle.retriever.parameters
    assert not any(name.startswith(("follows.", "precedes.")) for name in parameters.blend.coefficients)
    assert parameters.graphs.follows is None and parameters.graphs.precedes is None
