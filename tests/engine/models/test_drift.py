"""Ratings that change with time, and items unlike any that training saw."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from engine import InputError, Recommender, read_reviews, update
from engine.data.synthetic import generate_hotel_reviews
from engine.inference.predict import encode_request_pairs
from engine.inference.query import Pair, parse_request
from tests.planted import compute_test_rmse, train_quickly


def train_hybrid(reviews, **settings):
    return train_quickly(reviews, "hybrid", settings, short=False, retriever="popular")


@pytest.fixture(scope="module")
def reviews():
    """Over 1,000 days even items decline and odd ones improve. Each session of a user has a random offset."""
    rng = np.random.default_rng(0)
    user, item = np.arange(800).repeat(15), rng.random((800, 60)).argsort()[:, :15].ravel()
    day, session_offset = rng.integers(1000, size=2400).repeat(5), rng.normal(0, 0.5, 2400).repeat(5)
    latent = (
        3
        + np.where(item % 2, 1.6, -1.6) * (day / 1000 - 0.5)
        + session_offset
        + rng.normal(0, 0.4, len(user))
    )
    date = np.datetime64("2021-01-01") + day
    return pd.DataFrame({"user": user, "item": item, "date": date, "overall": latent.round().clip(1, 5)})


@pytest.fixture(scope="module")
def random_split(reviews):
    test = reviews.sample(frac=0.2, random_state=0)
    return train_hybrid(reviews.drop(test.index)), test


def test_the_future_is_predicted_from_recent_reviews(reviews):
    is_future = reviews.date > "2023-04-01"
    model, test = train_hybrid(reviews[~is_future]), reviews[is_future]
    assert compute_test_rmse(model, test) < 0.85 * compute_test_rmse(
        train_hybrid(reviews[~is_future], drift=False), test
    )
    predictions = model.predict(test)
    assert 0.8 < ((predictions.overall - test.overall.to_numpy()) / predictions["std"]).std() < 1.25
    assert_frame_equal(predictions, model.predict(test[["user", "item"]]))
    assert (model.recommend(1, rank_by="rating").item.astype(int) % 2 == 1).all()


def test_a_pairs_date_is_used_and_defaults_to_the_present(random_split):
    model, test = random_split
    shifted_dates = test.assign(date=test.date + pd.Timedelta(days=9))
    assert (
        compute_test_rmse(model, test)
        < 0.95 * compute_test_rmse(model, shifted_dates)
        < 0.85 * compute_test_rmse(model, test.drop(columns="date"))
    )
    pairs = pd.DataFrame({"user": "new", "item": 0, "date": ["2021-02-01", "2023-08-01", "2040-01-01", None]})
    early, late, future, now = model.predict(pairs).overall
    assert early > late + 0.8 and future == now == model.predict("new", 0).overall[0]
    recommendations = model.recommend(3)
    np.testing.assert_allclose(
        recommendations.overall, model.predict(3, recommendations.item).overall, atol=1e-5
    )
    with pytest.raises(InputError, match=r"row 1: 'date' is 'soon', not a date"):
        model.predict(pairs.assign(date="soon"))


def test_drift_is_robust_to_an_outlying_date_and_to_the_unit_of_time(reviews, random_split):
    model, test = random_split
    numbered = reviews.assign(date=(reviews.date - reviews.date.min()).dt.days)
    numbered.loc[numbered.index.difference(test.index)[0], "date"] = 90_000
    assert compute_test_rmse(
        train_hybrid(numbered.drop(test.index)), numbered.loc[test.index]
    ) == pytest.approx(compute_test_rmse(model, test), rel=0.02)


def test_new_reviews_count_as_recent_and_a_correction_reverts_them(random_split, tmp_path):
    model = random_split[0]
    new_reviews = pd.DataFrame(
        {"user": [f"n{index}" for index in range(30)], "item": 0, "date": "2023-10-01", "overall": 5}
    )
    pairs = pd.DataFrame({"user": "x", "item": 0, "date": ["2021-02-01", None]})
    gains = []
    for name, ratings in (("raised", [5]), ("corrected", [5, 2]), ("direct", [2])):
        model.save(tmp_path / name)
        for rating in ratings:
            update(tmp_path / name, reviews=new_reviews.assign(overall=rating))
        gains.append(Recommender.load(tmp_path / name).predict(pairs).overall - model.predict(pairs).overall)
    assert gains[0][1] > max(gains[0][0], 0) + 0.4
    assert gains[1][1] == pytest.approx(gains[2][1], abs=0.3)


@pytest.fixture(scope="module")
def hotel_model():
    reviews, hotels = (table.to_pandas() for table in generate_hotel_reviews(4000, 120))
    expensive = pd.DataFrame(
        {"item": ["priciest", "palace"], "city": "Rome", "price": [hotels.price.max(), 9e5]}
    )
    return train_hybrid(read_reviews(reviews, items=pd.concat([hotels, expensive])))


def test_stationary_ratings_give_no_drift(hotel_model):
    assert not hotel_model.bundle.model.uses_dates


def test_an_out_of_range_price_raises_neither_rating_nor_confidence(hotel_model):
    predictions = hotel_model.predict("new", ["priciest", "palace"])
    reviewed = hotel_model.predict("new", [f"h{index:04d}" for index in range(120)])
    assert predictions.overall[1] == predictions.overall[0] < reviewed.overall.max() - 0.2
    assert predictions["std"][1] > 0.9 * reviewed["std"].mean()


@pytest.mark.parametrize(
    "date", ["2021-02-01", "2021-02-01T01:00:00+01:00", "20210201", 20210201, 1612137600]
)
def test_a_request_date_is_parsed_in_every_format(random_split, date):
    pairs = encode_request_pairs(
        random_split[0].bundle,
        [parse_request(Pair, {"item": 0, "date": date}), parse_request(Pair, {"item": 0})],
    )
    np.testing.assert_array_equal(pairs.time, [1612137600, np.nan])


def test_one_popular_new_item_does_not_determine_the_rating_of_all_new_items(reviews):
    low_rated = pd.DataFrame({"user": np.arange(500), "item": 99, "overall": 1.0})
    low_rated["date"] = np.datetime64("2023-08-01") + np.arange(500) % 50
    before, after = (
        train_hybrid(table).predict(700, "new").overall[0]
        for table in (reviews, pd.concat([reviews, low_rated]))
    )
    assert after > before - 0.4
