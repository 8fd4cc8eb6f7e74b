"""The contract of every rating model and retriever."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from engine import InputError, Recommender, read_reviews
from engine.core.errors import DivergedError
from engine.models.registry import MODELS
from tests.planted import (
    CRITERIA,
    MODEL_CLASSES,
    compute_test_rmse,
    generate_planted_reviews,
    has_same_weights,
    train_quickly,
)

for_each_model = pytest.mark.parametrize("name", MODEL_CLASSES)
for_each_rating_model = pytest.mark.parametrize("name", MODELS)
RATING_COLUMNS = ["overall", "stars", "std", "criteria.food", "criteria.service"]
SMALL_REVIEWS = generate_planted_reviews(60, 20).train


@for_each_rating_model
def test_learns_the_planted_ratings(trained, name):
    test = generate_planted_reviews().test
    assert compute_test_rmse(trained(name), test) < 0.7 * test.overall.std()
    if MODELS[name].has_criteria:
        predicted = trained(name).predict(test)
        food, service = predicted["criteria.food"], predicted["criteria.service"]
        assert food.corr(test.food) > 0.7 and service.corr(test.service) > 0.5
        assert (food - service).corr(test.food - test.service) > 0.1


@pytest.mark.parametrize("name", [name for name in MODEL_CLASSES if name != "popular"])
def test_recommendations_follow_the_interactions_of_similar_users(trained, name):
    recommendations = trained(name).recommend(trained(name).users, k=3)
    assert (
        recommendations.user.str[1:].astype(int) % 2 == recommendations.item.str[1:].astype(int) % 2
    ).mean() > 0.75


@for_each_model
def test_unsupported_outputs_are_empty(trained, name):
    capabilities, row = trained(name).describe()["has"], trained(name).predict("u1", "i1").iloc[0]
    assert capabilities["ratings"] == (name in MODELS)
    expected = [capabilities[key] for key in ("ratings", "ratings", "distributions", "criteria", "criteria")]
    assert row[RATING_COLUMNS].notna().tolist() == expected
    if not capabilities["criteria"]:
        with pytest.raises(InputError, match=r"predicts no (criteria|ratings)"):
            trained(name).recommend("u1", weights={"food": 2})


@for_each_model
def test_ids_are_text(name):
    renamed = SMALL_REVIEWS.astype({"user": object}).replace(
        {"user": {"u0": "007", "u1": "7", "u2": "NA", "u3": 42}}
    )
    renamed.loc[renamed.index[renamed.user == 42][::2], "user"] = "42"
    model = train_quickly(renamed, name)
    assert len(model.users) == SMALL_REVIEWS.user.nunique()
    for user, original_id in (("007", "u0"), ("7", "u1"), ("NA", "u2"), (42, "u3"), ("42", "u3")):
        assert set(model.recommend(user, k=99).item) == set(SMALL_REVIEWS.item) - set(
            SMALL_REVIEWS.item[SMALL_REVIEWS.user == original_id]
        )


@for_each_model
def test_unknown_ids_get_one_labelled_cold_start_prediction(trained, name):
    model = trained(name)
    rows = model.predict([("new", "i38"), ("other", "i38"), ("new", "i1"), ("u1", "x"), ("u1", "y")])
    assert rows.user_status.tolist() == ["cold"] * 3 + ["known"] * 2
    assert rows.item_status.tolist() == ["known"] * 3 + ["cold"] * 2
    np.testing.assert_array_equal(rows.loc[[0, 3], RATING_COLUMNS], rows.loc[[1, 4], RATING_COLUMNS])
    assert model.recommend("new").item.tolist() == model.recommend().item.tolist()
    if name in MODELS:
        assert rows.overall[0] > rows.overall[2] + 1


@for_each_model
def test_recommendations_exclude_rated_items_and_are_never_padded(trained, name):
    model, reviews = trained(name), generate_planted_reviews().train
    unrated = set(reviews.item) - set(reviews.item[reviews.user == "u5"])
    ranking = model.recommend("u5", k=1000)
    assert sorted(ranking.item) == sorted(unrated)
    assert ranking["rank"].tolist() == list(range(1, len(unrated) + 1))
    assert ranking.score.is_monotonic_decreasing
    assert model.recommend("u5", k=4, exclude=ranking.item[:2]).item.tolist() == ranking.item[2:6].tolist()
    assert len(model.recommend("u5", only=[*ranking.item[:3], "absent"])) == 3
    assert model.recommend("u5", only=[]).empty
    assert len(model.recommend("u5", k=1000, include_rated=True)) == reviews.item.nunique()


@for_each_model
def test_predict_agrees_with_recommend(trained, name):
    recommendations = trained(name).recommend(["u3", "new"])
    assert_frame_equal(
        trained(name).predict(recommendations)[RATING_COLUMNS], recommendations[RATING_COLUMNS], atol=2e-6
    )


@for_each_model
def test_a_batch_equals_single_calls(trained, name):
    model, users = trained(name), ["u3", "new", "u8", "u3"]
    singles = pd.concat([model.recommend(user) for user in users], ignore_index=True)
    assert_frame_equal(model.recommend(users), singles, atol=2e-6)


@for_each_model
def test_a_loaded_bundle_equals_the_saved_model(trained, name, tmp_path):
    model = trained(name)
    model.save(tmp_path)
    loaded = Recommender.load(tmp_path)
    assert_frame_equal(loaded.recommend(["u1", "new"]), model.recommend(["u1", "new"]), check_exact=True)
    assert_frame_equal(
        loaded.predict(generate_planted_reviews().test),
        model.predict(generate_planted_reviews().test),
        check_exact=True,
    )


def test_every_model_serves_without_torch_or_ray(trained, tmp_path):
    for name in MODEL_CLASSES:
        trained(name).save(tmp_path / name)
    program = (
        "import sys, pathlib; from engine import Recommender\n"
        "for path in pathlib.Path(sys.argv[1]).iterdir(): Recommender.load(path).recommend('u1')\n"
        "assert not {'torch', 'ray'} & sys.modules.keys()\n"
        "from engine import train; from tests.planted import generate_planted_reviews\n"
        "train(generate_planted_reviews().train, settings={'epochs': 1}); assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@for_each_model
def test_the_same_seed_gives_the_same_model(name):
    assert has_same_weights(
        train_quickly(SMALL_REVIEWS, name, seed=3),
        train_quickly(SMALL_REVIEWS.sample(frac=1, random_state=0), name, seed=3),
    )


@for_each_rating_model
def test_each_column_keeps_its_scale(name):
    rng = np.random.default_rng(0)
    reviews = SMALL_REVIEWS.assign(
        overall=SMALL_REVIEWS.overall - rng.integers(2, size=len(SMALL_REVIEWS)) / 2,
        food=SMALL_REVIEWS.food * 20 - rng.integers(20, size=len(SMALL_REVIEWS)),
        service=SMALL_REVIEWS.service / 5 + rng.random(len(SMALL_REVIEWS)) / 9,
    )
    rows = train_quickly(reviews, name).predict(
        pd.concat([reviews, reviews.assign(user="new"), reviews.assign(item="x")])
    )
    assert rows.overall.between(0.5, 5).all()
    assert rows.stars.isin(np.arange(1, 11) / 2).all()
    if MODELS[name].has_criteria:
        for criterion in CRITERIA:
            actual, predicted = reviews[criterion], rows[f"criteria.{criterion}"]
            assert predicted.between(actual.min() - 1e-5, actual.max() + 1e-5).all()
            assert abs(predicted.mean() - actual.mean()) < 0.5 * actual.std()


@for_each_rating_model
def test_a_continuous_overall_rating_works(name):
    reviews = SMALL_REVIEWS.assign(
        overall=SMALL_REVIEWS.overall * 17 + np.random.default_rng(0).random(len(SMALL_REVIEWS))
    )
    rows = train_quickly(reviews, name).predict(reviews)
    assert rows[["overall", "stars"]].stack().between(17, 86).all()


@pytest.mark.parametrize("name", [name for name, cls in MODELS.items() if cls.has_criteria])
def test_a_missing_criterion_is_masked(name):
    incomplete = SMALL_REVIEWS.assign(food=SMALL_REVIEWS.food.where(np.arange(len(SMALL_REVIEWS)) % 3 == 0))
    assert (
        abs(
            train_quickly(incomplete, name).predict(SMALL_REVIEWS)["criteria.food"].mean()
            - SMALL_REVIEWS.food.mean()
        )
        < 0.4
    )


@for_each_model
@pytest.mark.parametrize(
    "reviews",
    [
        SMALL_REVIEWS.drop(columns=CRITERIA),
        SMALL_REVIEWS.assign(overall=4, food=4, service=4),
        SMALL_REVIEWS[SMALL_REVIEWS.user == "u0"],
        SMALL_REVIEWS[SMALL_REVIEWS.item == "i0"],
        SMALL_REVIEWS.assign(user=""),
        SMALL_REVIEWS[:1],
    ],
    ids=["no criteria", "all equal", "one user", "one item", "all anonymous", "one review"],
)
def test_degenerate_reviews_train(name, reviews, tmp_path):
    train_quickly(reviews, name).save(tmp_path)
    recommendations = Recommender.load(tmp_path).recommend(["new", "u0"], include_rated=True)
    assert len(recommendations) == 2 * min(10, reviews.item.nunique())
    assert np.isfinite(recommendations.score).all()
    if name in MODELS:
        assert recommendations.overall.between(reviews.overall.min(), reviews.overall.max()).all()


@for_each_model
def test_anonymous_reviews_inform_the_item_and_create_no_user(name):
    anonymous = pd.DataFrame(
        {"user": ["", "guest"] * 40, "item": "i0", "overall": 5, "food": 5, "service": 5}
    )
    model = train_quickly(
        read_reviews(pd.concat([SMALL_REVIEWS, anonymous]), anonymous="guest"), name, short=False
    )
    assert model.describe()["training"]["reviews"] == len(SMALL_REVIEWS) + 80
    assert sorted(model.users) == sorted(set(SMALL_REVIEWS.user))
    if name in MODELS:
        assert (
            model.predict("guest", "i0").overall[0]
            > SMALL_REVIEWS.overall[SMALL_REVIEWS.item == "i0"].mean() + 1.5
        )
    else:
        assert "i0" in model.recommend("guest", k=3).item.tolist()


@for_each_model
def test_the_latest_of_repeated_reviews_counts(name):
    latest = SMALL_REVIEWS.assign(date="2024-05-01")
    earlier = latest[:50].assign(date="2020-01-01", overall=6 - latest.overall[:50])
    assert has_same_weights(train_quickly(pd.concat([latest, earlier]), name), train_quickly(latest, name))


@pytest.mark.parametrize(
    "name", [name for name, cls in MODEL_CLASSES.items() if "learning_rate" in cls.Settings.model_fields]
)
@pytest.mark.parametrize("learning_rate", [1e3, 1e30])
def test_divergence_is_an_error_and_writes_nothing(name, learning_rate, tmp_path):
    with pytest.raises(DivergedError, match="learning_rate"):
        train_quickly(SMALL_REVIEWS, name, {"learning_rate": learning_rate}, out=tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


@for_each_model
def test_unknown_settings_are_refused(name):
    with pytest.raises(InputError, match="epoks: unknown name"):
        train_quickly(SMALL_REVIEWS, name, {"epoks": 3})
