"""Side-table columns that were computed from the interactions are detected, named and not learned from."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Recommender, evaluate, inspect, read_reviews, update
from engine.data.prepare import create_local_scan, find_encoding
from engine.evaluation.conclusion import summarize_evaluation
from engine.workflows.sharding import shard_reviews
from tests.planted import has_same_weights, train_quickly


def generate_hotels(seed=0, item_count=150, reviews_per_item=20):
    """Return reviews, and an item table whose columns predict quality and popularity but saw no review."""
    rng = np.random.default_rng(seed)
    quality, size = rng.normal(size=(2, item_count))
    popularity = np.exp(0.8 * size)
    row_count = item_count * reviews_per_item
    item = rng.choice(item_count, row_count, p=popularity / popularity.sum())
    reviews = pd.DataFrame({"user": rng.integers(row_count // 5, size=row_count), "item": item})
    overall = 3.5 + 0.5 * quality[item] + rng.normal(0, 0.8, row_count)
    reviews["overall"] = overall.round().clip(1, 5)
    service = overall + rng.normal(0, 0.6, item_count)[item] + rng.normal(0, 0.5, row_count)
    reviews["service"] = service.round().clip(1, 5)
    noise = rng.normal(0, 0.6, (4, item_count))
    hotels = {
        "item": range(item_count),
        "stars": (3 + 0.8 * quality + noise[0]).round().clip(1, 5),
        "price": np.exp(5 + 0.4 * quality + 0.5 * noise[1]).round(),
        "rooms": np.exp(4 + 0.8 * size + noise[2]).round(),
        "city": np.where(quality + noise[3] > 0, "Rome", "Oslo"),
    }
    return reviews.drop_duplicates(["user", "item"]), pd.DataFrame(hotels)


REVIEWS, HOTELS = generate_hotels()
BY_ITEM = REVIEWS.groupby("item")
MEAN, COUNT = BY_ITEM.overall.mean(), BY_ITEM.size()
STALE = REVIEWS[: len(REVIEWS) * 3 // 4].groupby("item")
DERIVED = {
    "exact mean": MEAN,
    "half stars": (2 * MEAN).round() / 2,
    "whole stars": MEAN.round(),
    "out of ten": (2 * MEAN).round(1),
    "stale mean": STALE.overall.mean().round(1),
    "mean as text": MEAN.map("Rated {:.1f} of 5".format).str.replace(".", ","),
    "criterion mean": BY_ITEM.service.mean().round(1),
    "exact count": COUNT,
    "stale count": STALE.size(),
    "log count": np.log(COUNT),
    "count as text": (100 * COUNT).map("{:,} opinions".format),
}
LEAKY_HOTELS = HOTELS.assign(x=DERIVED["half stars"], y=COUNT, z=DERIVED["mean as text"])


def find_names(reviews, **tables):
    reviews = read_reviews(reviews, **tables)
    return [
        column.name
        for column in find_encoding(reviews, create_local_scan(reviews.clean())).schema.derived_columns
    ]


@pytest.mark.parametrize("case", DERIVED)
def test_a_derived_column_is_detected_by_its_values_from_all_rows_or_a_fold(case):
    for reviews in (REVIEWS, REVIEWS.sample(frac=0.8, random_state=0)):
        assert find_names(reviews, items=HOTELS.assign(x=DERIVED[case])) == ["x"]


@given(st.integers(0, 1000), st.sampled_from([12, 40, 300]), st.sampled_from([3, 20, 100]))
def test_independent_attributes_are_kept(seed, item_count, reviews_per_item):
    reviews, hotels = generate_hotels(seed, item_count, reviews_per_item)
    assert find_names(reviews, items=hotels, criteria=[], scale=(1, 5)) == []


def test_a_derived_column_is_detected_by_its_name():
    derived = [
        "avg_rating",
        "averageRating",
        "vote_average",
        "Number of Reviews",
        "# reviews",
        "ratings_count",
    ]
    derived += ["numreviews", "rating_number", "review_scores_value", "average_stars", "total_bookings"]
    kept = ["star_rating", "rating", "room_count", "avg_price", "sea_view", "no view", "number_of_rooms"]
    values = np.random.default_rng(0).integers(1, 6, (len(HOTELS), len(derived + kept)))
    assert find_names(REVIEWS, items=HOTELS.join(pd.DataFrame(values, columns=derived + kept))) == derived


def test_user_columns_and_event_counts_are_detected():
    by_user = REVIEWS.groupby("user").overall
    users = pd.DataFrame({"x": by_user.mean().round(1), "y": by_user.size()}).reset_index()
    assert find_names(REVIEWS, users=users.assign(age=20 + users.user % 50)) == ["x", "y"]
    events = REVIEWS[["user", "item"]].assign(event=np.where(REVIEWS.overall == 5, "purchase", "view"))
    purchases = (events.event == "purchase").groupby(events.item).sum()
    assert find_names(None, events=events, items=HOTELS.assign(x=purchases)) == ["x"]


@pytest.mark.parametrize(("tables", "expected_count"), [({}, 1), ({"items": LEAKY_HOTELS}, 2)])
def test_only_a_side_table_costs_another_scan(tables, expected_count):
    reviews, functions = read_reviews(REVIEWS, **tables), []
    find_encoding(reviews, lambda function: functions.append(function) or map(function, reviews.clean()))
    assert len(functions) == expected_count


@pytest.mark.usefixtures("cluster")
def test_ray_data_finds_the_same_columns():
    encoding, _ = shard_reviews(read_reviews(REVIEWS, items=LEAKY_HOTELS), 2)
    assert encoding.schema.get_derived_names("item") == ["x", "y", "z"]


def test_derived_columns_change_no_weight_in_training_or_updates_and_still_filter(tmp_path, caplog):
    users = REVIEWS.groupby("user").overall.mean().rename("w").reset_index().assign(age=lambda t: t.user % 9)
    inputs = {"plain": (HOTELS, users.drop(columns="w")), "leaky": (LEAKY_HOTELS, users)}
    models = [
        train_quickly(read_reviews(REVIEWS, items=items, users=users), "matchbox", out=tmp_path / name)
        for name, (items, users) in inputs.items()
    ]
    assert has_same_weights(*models)
    assert (
        "item column 'y' is not learned from" in caplog.text and "each user's mean 'overall'" in caplog.text
    )
    update(tmp_path / "plain", items=HOTELS.assign(item=HOTELS.item + 10))
    update(tmp_path / "leaky", items=LEAKY_HOTELS.assign(item=HOTELS.item + 10, avg_score=HOTELS.city))
    plain, leaky = (Recommender.load(tmp_path / name) for name in inputs)
    assert len(leaky.items) == 160 and has_same_weights(plain, leaky)
    recommended = models[1].recommend(filter={"x": 3.0}).item.astype(int)
    assert len(recommended) == 10 and (LEAKY_HOTELS.x[recommended] == 3).all()


def test_inspect_names_the_columns():
    columns = inspect(read_reviews(REVIEWS, items=LEAKY_HOTELS)).columns
    assert [row["column"] for row in columns if "not learned from" in row["role"]] == ["x", "y", "z"]


def run_evaluation(reviews, items):
    settings = {"matchbox": {"epochs": 4}}
    return evaluate(reviews, "matchbox", settings, items=items, fold_col="part", k=0, workers=1)


def test_an_evaluation_is_not_inflated_and_names_the_columns():
    reviews = REVIEWS.assign(part=np.where(REVIEWS.item % 3, "train", "test"))
    plain, leaky = (run_evaluation(reviews, items) for items in (HOTELS, LEAKY_HOTELS))
    assert leaky.table().rmse.item() == plain.table().rmse.item()
    assert summarize_evaluation(leaky)[-1].endswith("item column 'x', item column 'y', item column 'z'.")
    assert plain.derived_columns == []


def test_an_evaluation_decides_without_its_test_rows():
    is_test = REVIEWS.item % 10 > 0
    noise = np.random.default_rng(0).uniform(3, 4, len(HOTELS))
    hotels = HOTELS.assign(x=MEAN.where(MEAN.index % 10 > 0, noise[MEAN.index]))
    result = run_evaluation(REVIEWS.assign(part=np.where(is_test, "test", "train")), hotels)
    assert result.derived_columns == [{"role": "item", "name": "x", "fold_count": 0}]
    assert "1 of 1 folds did not detect" in summarize_evaluation(result)[-1]
