"""Given criteria, drivers and a query's criteria, on data with known weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from engine import InputError, Recommender, read_reviews, update
from engine.data.user_batches import UserBatch
from engine.models.bayesian.hybrid import aggregation, aggregation_fit
from engine.models.registry import MODELS
from tests.planted import generate_planted_reviews, train_quickly

CRITERIA = ["clean", "location", "value"]
SHARED_WEIGHTS = np.array([0.45, 0.35, 0.2])
USER_WEIGHTS = np.array([0.3, -0.3, 0])  # added for even users, subtracted for odd ones


@pytest.fixture(scope="module")
def hotel_data():
    """Training and test reviews, and hotels. `h0` equals its city's mean, except in cleanliness."""
    rng = np.random.default_rng(0)
    user, item = np.arange(300).repeat(30), rng.random((300, 60)).argsort()[:, :30].ravel()
    quality = rng.normal(0, 0.6, (60, 3))
    quality[0] = quality[2::2].mean(0) - [1, 0, 0]
    criteria = (3 + quality[item] + rng.normal(0, 0.7, (len(user), 3))).round().clip(1, 5)
    weights = SHARED_WEIGHTS + np.where(user % 2, -1, 1)[:, None] * USER_WEIGHTS
    overall = ((criteria * weights).sum(1) + rng.normal(0, 0.15, len(user))).round().clip(1, 5)
    ids = {"user": [f"u{index}" for index in user], "item": [f"h{index}" for index in item]}
    reviews = pd.DataFrame(ids | {"overall": overall} | dict(zip(CRITERIA, criteria.T, strict=True)))
    test = reviews.sample(frac=0.15, random_state=0)
    hotels = pd.DataFrame(
        {"item": [f"h{index}" for index in range(60)], "city": ["Rome", "Paris"] * 29 + ["Rome", "Oslo"]}
    )
    return (
        reviews.drop(test.index),
        test.reset_index(drop=True),
        hotels.assign(true_cleanliness=quality[:, 0]),
    )


@pytest.fixture(scope="module")
def model(hotel_data):
    reviews = read_reviews(hotel_data[0], items=hotel_data[2][["item", "city"]])
    return train_quickly(reviews, "hybrid", short=False, retriever="popular")


def compute_rmse(predictions, test):
    return np.sqrt(((predictions.overall - test.overall) ** 2).mean())


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].has_criteria])
def test_a_better_criterion_raises_the_overall_rating_unless_the_docs_say_otherwise(trained, name, request):
    bundle, items = trained(name).bundle, np.arange(40)
    predicted = bundle.model.predict_criteria(
        UserBatch.from_stored(np.array([1]), bundle.history), items * 0, items
    )
    overall = bundle.model.aggregate(predicted).overall
    manual = (request.config.rootpath / "docs" / "models.md").read_text()
    (row,) = (
        line for line in manual.splitlines() if line.startswith(f"| `{name}` |") and line.count("|") == 6
    )
    for step in np.eye(2) / 2:
        changed = bundle.model.aggregate(replace(predicted, criteria=predicted.criteria + step)).overall
        if "| independently |" in row:
            np.testing.assert_array_equal(changed, overall)
        else:
            assert (changed - overall).mean() > 0.01


def test_each_given_criterion_lowers_the_error_and_std_stays_calibrated(model, hotel_data):
    test = hotel_data[1]
    errors = [compute_rmse(model.predict(test), test)]
    for count in (1, 2, 3):
        predictions = model.predict(
            test.drop(columns=CRITERIA[count:]), given_criteria=True, probabilities=True
        )
        errors.append(compute_rmse(predictions, test))
        assert (predictions.given_criteria == count).all() and (
            predictions["criteria.clean"] == test.clean
        ).all()
        assert 0.65 < ((predictions.overall - test.overall) / predictions["std"]).std() < 1.15
        np.testing.assert_allclose(predictions.filter(like="probability.").sum(axis=1), 1)
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.5 * errors[0]
    cold_start = model.predict(test.assign(user="new"), given_criteria=True)
    assert errors[-1] < 0.8 * compute_rmse(cold_start, test)


def test_criteria_are_used_only_if_requested_and_present(model, hotel_data):
    test = hotel_data[1].head(20)
    baseline = model.predict(test[["user", "item"]])
    assert_frame_equal(model.predict(test), baseline)
    partly_given = test.mask(np.outer(test.index < 10, test.columns.isin(CRITERIA)))
    predictions = model.predict(partly_given, given_criteria=True)
    assert_frame_equal(predictions.drop(columns="given_criteria")[:10], baseline[:10])
    single_calls = [model.predict(partly_given[index : index + 1], given_criteria=True) for index in (0, 19)]
    assert_frame_equal(pd.concat(single_calls).set_axis([0, 19]), predictions.loc[[0, 19]], atol=1e-5)


def test_invalid_given_criteria_are_rejected(model, trained, hotel_data):
    test = hotel_data[1].head(3)
    for table, message in (
        (test[["user", "item"]], "gives no criterion"),
        (test.assign(clean=[1, 9, 2]), "row 2: 'clean' is .*9.*outside the scale 1 to 5"),
        (test.assign(clean="dirty"), "not a number"),
        ([("u1", "h1")], "pass a table"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(table, given_criteria=True)
    with pytest.raises(InputError, match="Train it again with `hybrid`"):
        trained("bias").predict(generate_planted_reviews().test, given_criteria=True)


def test_drivers_recover_the_shared_and_per_user_weights(model):
    shared = model.drivers().set_index("criterion")
    assert shared.index.tolist() == CRITERIA
    assert (abs(shared.weight - SHARED_WEIGHTS) < 3 * shared["std"] + 0.01).all() and shared[
        "std"
    ].max() < 0.03
    standardised_errors = []
    for index in range(40):
        user_drivers = model.drivers(f"u{index}").set_index("criterion").loc[CRITERIA]
        assert (user_drivers.weight["clean"] > user_drivers.weight["location"]) == (index % 2 == 0)
        standardised_errors.append(
            (user_drivers.weight - SHARED_WEIGHTS - (-1) ** index * USER_WEIGHTS) / user_drivers["std"]
        )
    assert 0.5 < np.std(standardised_errors) < 1.5


def test_item_drivers_are_sorted_by_gain(model):
    drivers = model.drivers(item="h0", peers="City")
    assert drivers.criterion[0] == "clean" and drivers.gain.is_monotonic_decreasing
    assert drivers.gap[0] == pytest.approx(1, abs=0.3) and abs(drivers.gap[1:]).max() < 0.3
    np.testing.assert_allclose(drivers.gain, drivers.weight * (drivers.peers - drivers.rating), atol=1e-5)
    assert not drivers.peers.equals(model.drivers(item="h0").peers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"user": "nobody"}, "no user 'nobody'"),
        ({"item": "nothing"}, "no item 'nothing'"),
        ({"user": "u1", "item": "h1"}, "a user, an item or neither"),
        ({"peers": "city"}, "those of an item"),
        ({"item": "h1", "peers": "town"}, "no column 'town'. Its columns are 'city'"),
        ({"item": "h59", "peers": "city"}, "has no peers"),
    ],
)
def test_invalid_drivers_arguments_are_rejected(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.drivers(**arguments)


def build_ratings(name, other):
    """Return six reviews whose overall rating equals criterion `name`, and is opposite to `other`."""
    return [
        {"item": f"h{index}", "overall": rating, "criteria": {name: rating, other: 6 - rating, "value": 3}}
        for index, rating in enumerate([5, 1] * 3, 1)
    ]


def test_a_user_whose_ratings_follow_cleanliness_gets_cleaner_hotels(model, hotel_data):
    cleanliness = hotel_data[2].set_index("item").true_cleanliness
    for_cleanliness, for_location = (
        cleanliness[model.recommend(ratings=build_ratings(*names)).item].mean()
        for names in (("clean", "location"), ("location", "clean"))
    )
    assert for_cleanliness > for_location + 0.2


def test_an_update_learns_a_new_users_weights(model, tmp_path):
    model.save(tmp_path)
    rows = [{"user": "ana", **row, **row["criteria"]} for row in build_ratings("location", "clean")]
    update(tmp_path, reviews=pd.DataFrame(rows).drop(columns="criteria"))
    updated = Recommender.load(tmp_path)
    assert updated.drivers("ana").criterion[0] == "location"
    pair = pd.DataFrame({"user": ["ana", "new"], "item": "h9", "clean": 1, "location": 5})
    updated_user, cold_start_user = updated.predict(pair, given_criteria=True).overall
    assert updated_user > cold_start_user + 0.7


@given(st.integers(0, 1000))
def test_closed_form_leave_one_out_effects_equal_refitting(seed):
    rng = np.random.default_rng(seed)
    design, residual = aggregation.add_intercept(rng.normal(size=(12, 3))), rng.normal(size=12)
    groups, penalties = rng.integers(5, size=12), rng.uniform(1, 30, 3)
    effects = aggregation_fit._leave_one_out(aggregation.Regression(design, residual), groups, penalties)
    for index in range(12):
        others = (groups == groups[index]) & (np.arange(12) != index)
        precision = design[others].T @ design[others] + aggregation.build_prior_precision(penalties, 3)
        expected = np.linalg.solve(precision, residual[others] @ design[others])
        np.testing.assert_allclose(effects[index], expected, atol=1e-4)
