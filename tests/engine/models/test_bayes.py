"""Properties of matchbox, hybrid and vae beyond the contract of all models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from engine import Recommender, evaluate, read_reviews, update
from engine.models.bayesian import trainer
from engine.models.bayesian.posterior import GaussianPosterior, Sites, update_users
from engine.models.registry import MODELS
from engine.ops.interaction_matrix import NumpyInteractionMatrix
from tests.planted import compute_test_rmse, generate_planted_reviews, train_quickly

bayesian = pytest.mark.parametrize("name", ["matchbox", "hybrid"])


@pytest.fixture(scope="module")
def feature_data():
    """Ratings that follow numbers, a category and tags. Only luxury travellers like expensive hotels."""
    rng = np.random.default_rng(0)
    users = pd.DataFrame(
        {"user": range(300), "style": rng.choice(["budget", "luxury"], 300), "age": rng.integers(20, 70, 300)}
    )
    spa, noisy = rng.random((2, 150)) < 0.4
    tags = [
        "|".join(["wifi", *["spa"] * has_spa, *["noisy"] * is_noisy])
        for has_spa, is_noisy in zip(spa.tolist(), noisy.tolist(), strict=True)
    ]
    items = pd.DataFrame(
        {"item": range(150), "price": np.exp(rng.normal(4.5, 0.5, 150)).round(), "tags": tags}
    )
    user, item = rng.integers(300, size=5000), rng.integers(150, size=5000)
    price_effect = (
        np.where(users["style"] == "luxury", 1.4, -1.4)[user] * (np.log(items.price.to_numpy()) - 4.5)[item]
    )
    latent = 3 + price_effect + 0.7 * spa[item] - 0.7 * noisy[item] + (users.age.to_numpy()[user] - 45) / 30
    reviews = pd.DataFrame(
        {"user": user, "item": item, "overall": (latent + rng.normal(0, 0.4, 5000)).round().clip(1, 5)}
    )
    return reviews, users, items


@bayesian
@pytest.mark.parametrize("split", ["users", "items"])
def test_features_lower_the_error_on_unseen_ids(feature_data, name, split):
    reviews, users, items = feature_data
    variants = {"with": {"model": name}, "without": {"model": name, "features": False}}
    table = evaluate(
        read_reviews(reviews, users=users, items=items),
        list(variants),
        variants,
        split=split,
        folds=2,
        k=0,
        workers=1,
    ).table()
    assert table.rmse["with"] < 0.75 * table.rmse["without"]


@bayesian
def test_features_alone_match_cold_start_users_to_cold_start_items(feature_data, name):
    reviews, users, items = feature_data
    users = pd.concat(
        [users, pd.DataFrame({"user": ["rich", "thrifty"], "style": ["luxury", "budget"], "age": 45})]
    )
    items = pd.concat(
        [items, pd.DataFrame({"item": ["palace", "hostel"], "price": [250, 30], "tags": "wifi"})]
    )
    model = train_quickly(read_reviews(reviews, users=users, items=items), name, short=False)
    for user, expected_item in (("rich", "palace"), ("thrifty", "hostel")):
        recommendations = model.recommend(user, only=["palace", "hostel"])
        assert (recommendations.item[0], recommendations.user_status[0], recommendations.item_status[0]) == (
            expected_item,
            "cold",
            "cold",
        )
        assert recommendations.overall[0] > recommendations.overall[1] + 1.5


@bayesian
def test_distributions_follow_each_users_use_of_the_scale(name):
    reviews = generate_planted_reviews().train.copy()
    is_extreme = reviews.user.str[1:].astype(int) % 3 == 0
    reviews.loc[is_extreme, "overall"] = np.where(reviews.overall[is_extreme] >= 3, 5, 1)
    model = train_quickly(reviews[["user", "item", "overall"]], name, short=False)
    middle_probability = model.predict(reviews, probabilities=True)[
        [f"probability.{rating}" for rating in (2, 3, 4)]
    ].sum(axis=1)
    assert middle_probability[is_extreme].mean() < 0.75 * middle_probability[~is_extreme].mean()


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].has_distributions])
def test_a_distribution_agrees_with_its_summaries_and_is_wider_for_a_cold_start_user(trained, name):
    test, values = generate_planted_reviews().test, np.arange(1, 6)
    rows = trained(name).predict(test, probabilities=True)
    probabilities = rows[[f"probability.{rating}" for rating in values]].to_numpy()
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_allclose(probabilities @ values, rows.overall, atol=1e-5)
    np.testing.assert_allclose(probabilities @ values**2 - rows.overall**2, rows["std"] ** 2, atol=1e-4)
    assert (values[(probabilities.cumsum(1) < 0.5).sum(1)] == rows.stars).all()
    assert 0.7 < ((rows.overall - test.overall) / rows["std"]).std() < 1.3
    assert trained(name).predict(test.assign(user="new"))["std"].mean() > 1.1 * rows["std"].mean()


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].has_fold_in])
def test_fold_in_of_query_ratings_matches_training_on_them(trained, name):
    """For the VAE, this also shows that its posterior has not collapsed."""
    model, reviews = trained(name), generate_planted_reviews().train
    mean_residual = (
        (reviews.overall - reviews.groupby("item").overall.transform("mean")).groupby(reviews.user).mean()
    )
    means = []
    for user in (mean_residual.idxmin(), mean_residual.idxmax()):
        folded_in = model.recommend(ratings=reviews[reviews.user == user], k=40).set_index("item").overall
        assert (folded_in - model.predict(user, folded_in.index).overall.to_numpy()).abs().mean() < 0.1
        means.append(folded_in.mean())
    assert means[1] > means[0] + 1


@bayesian
def test_cold_start_predictions_are_accurate_after_training_on_dense_data(trained, name):
    reviews, test = generate_planted_reviews().train, generate_planted_reviews().test
    item_mean = test.item.map(reviews.groupby("item").overall.mean())
    assert compute_test_rmse(trained(name), test.assign(user="new")) < 1.05 * np.sqrt(
        ((item_mean - test.overall) ** 2).mean()
    )
    assert compute_test_rmse(trained(name), test.assign(item="new")) < 1.05 * test.overall.std()


@bayesian
def test_long_runs_on_users_with_one_review_do_not_overfit(hotels, name):
    errors = (
        evaluate(hotels / "reviews.csv", ["bias", name], {name: {"epochs": 80}}, folds=2, k=0, workers=1)
        .table()
        .rmse
    )
    assert errors[name] < 1.02 * errors["bias"]


def test_block_size_does_not_change_the_model(trained, monkeypatch):
    monkeypatch.setitem(trainer._REVIEWS_PER_BLOCK, "cpu", 700)
    blocked = train_quickly(generate_planted_reviews().train, "matchbox", short=False).predict(
        generate_planted_reviews().test
    )
    np.testing.assert_allclose(
        blocked.overall, trained("matchbox").predict(generate_planted_reviews().test).overall, atol=2e-3
    )


def test_core_count_does_not_change_the_model(monkeypatch):
    monkeypatch.setitem(trainer._REVIEWS_PER_BLOCK, "cpu", 700)

    def train_with_cores(core_count):
        monkeypatch.setattr("pyarrow.cpu_count", lambda: core_count)
        return train_quickly(
            generate_planted_reviews().train, "hybrid", {"head_steps": 20, "retriever.ease_block": 20}
        )

    serial, parallel = (train_with_cores(count).recommend(["u1", "u2"]) for count in (1, 4))
    pd.testing.assert_frame_equal(serial, parallel, rtol=1e-4)


def test_closed_form_leave_one_out_equals_refitting():
    rng = np.random.default_rng(0)
    items = GaussianPosterior(rng.normal(size=(6, 3)), np.zeros((6, 3, 3)))
    target, precision, prior_mean = rng.normal(size=6), rng.random(6) + 0.5, np.zeros((1, 3))

    def fit_user(reviews):
        matrix = NumpyInteractionMatrix(np.array([0, len(reviews)]), np.zeros(len(reviews), int), reviews)
        sites = Sites(target[reviews], precision[reviews], prior_mean)
        return update_users(matrix, items, sites, prior_mean, np.ones(3))

    affinity, variance, user_bias, _ = fit_user(np.arange(6)).leave_one_out()
    for index in range(6):
        user, design = fit_user(np.delete(np.arange(6), index)).users, items.design[index]
        expected = (
            user.mean[0] @ design + items.bias[index],
            design @ user.covariance[0] @ design,
            user.bias[0],
        )
        assert (affinity[index], variance[index], user_bias[index]) == pytest.approx(expected)


def test_residual_neighbours_capture_narrow_tastes_also_after_an_update(tmp_path):
    """Each user samples three of 30 breweries, and has an independent opinion of each."""
    rng = np.random.default_rng(0)
    user = np.arange(600).repeat(24)
    brewery = rng.random((600, 30)).argsort()[:, :3].repeat(8, 1).ravel()
    latent = 3 + rng.normal(0, 1, (600, 30))[user, brewery] + rng.normal(0, 0.3, len(user))
    item = brewery * 8 + np.arange(len(user)) % 8
    reviews = pd.DataFrame({"user": user, "item": item, "overall": latent.round().clip(1, 5)})
    test = reviews.sample(frac=0.2, random_state=0)
    train = reviews.drop(test.index)
    model = train_quickly(train, "hybrid", {"traits": 2}, short=False, out=tmp_path)
    hybrid = model.bundle.model
    neighbours = replace(hybrid.parameters.neighbours, weights=np.zeros(2))
    ablated = hybrid.replace_parameters(replace(hybrid.parameters, neighbours=neighbours))
    assert compute_test_rmse(model, test) < 0.95 * compute_test_rmse(
        Recommender(replace(model.bundle, model=ablated)), test
    )

    update(tmp_path, reviews=train[train.user < 50].assign(user=train.user + 1000))
    originals = test[test.user < 50]
    copies = originals.assign(user=originals.user + 1000)
    assert compute_test_rmse(Recommender.load(tmp_path), copies) < 1.1 * compute_test_rmse(model, originals)
