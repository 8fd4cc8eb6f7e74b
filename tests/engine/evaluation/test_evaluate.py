import json
import re

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from engine import InputError, evaluate, read_reviews
from engine.evaluation.splits import make_folds
from engine.workflows.config import TrainConfig
from engine.workflows.fold_training import fit_fold
from tests.planted import (
    CRITERIA,
    MODEL_CLASSES,
    generate_planted_events,
    generate_planted_reviews,
    train_quickly,
)

DATA = pd.concat(
    [
        generate_planted_reviews().train.assign(part="train"),
        generate_planted_reviews().test.assign(part="Test"),
    ],
    ignore_index=True,
)


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_scrambling_the_test_rows_changes_no_prediction(name):
    data = pd.concat(
        [
            generate_planted_reviews(60, 20).train.assign(part="train"),
            generate_planted_reviews(60, 20).test.assign(part="test"),
        ]
    )
    data.loc[data.user == "u7", "part"] = "test"
    scrambled, test = data.copy(), (data.part == "test").to_numpy()
    scrambled.loc[test, ["overall", *CRITERIA]] = (
        np.random.default_rng(0).integers(2, 15, (test.sum(), 3)) / 2
    )
    config = TrainConfig.from_settings(name, {"epochs": 3})
    original, retrained = (
        fit_fold(make_folds(read_reviews(source), fold_col="part"), 0, config) for source in (data, scrambled)
    )
    assert_frame_equal(original.predict(data), retrained.predict(data), check_exact=True)
    assert_frame_equal(original.recommend(["u1", "u7"]), retrained.recommend(["u1", "u7"]), check_exact=True)
    assert "u7" not in original.users


@pytest.mark.parametrize(
    ("split", "disjoint_columns"),
    [("random", ["user", "item"]), ("users", ["user"]), ("items", ["item"]), ("time", ["user", "item"])],
)
def test_train_and_test_sets_are_disjoint_even_with_repeated_pairs(split, disjoint_columns):
    data = pd.concat([DATA, DATA[:500]]).assign(
        timestamp=np.random.default_rng(0).integers(50, size=len(DATA) + 500)
    )
    folds, test_count = make_folds(read_reviews(data), split, 4), 0
    for fold in range(len(folds.names)):
        train, test = folds.select_train(fold).to_pandas(), folds.select_test(fold).to_pandas()
        assert len(train) + len(test) == len(DATA)
        assert train[disjoint_columns].drop_duplicates().merge(test[disjoint_columns]).empty
        assert split != "time" or train.time.max() < test.time.min()
        test_count += len(test)
    assert test_count == (pytest.approx(0.2 * len(DATA), rel=0.15) if split == "time" else len(DATA))


def test_metrics_equal_those_of_a_directly_trained_model():
    evaluation = evaluate(DATA, ["bias", "popular"], fold_col="part", k=5, workers=1)
    result = evaluation.table()
    assert re.search(rf"by the column 'part'.*bias +{result.rmse['bias']:.4f}", repr(evaluation), re.DOTALL)
    model, test = (
        train_quickly(generate_planted_reviews().train, short=False),
        generate_planted_reviews().test,
    )
    predicted = model.predict(test)
    assert result.mae["bias"] == pytest.approx((predicted.overall - test.overall).abs().mean())
    assert result["mae.food"]["bias"] == pytest.approx((predicted["criteria.food"] - test.food).abs().mean())
    liked = test[test.overall >= 3]
    recommendations = model.recommend(liked.user.unique(), k=5)
    assert result.precision["bias"] == pytest.approx(
        len(recommendations.merge(liked, on=["user", "item"])) / len(recommendations)
    )
    assert result.coverage["bias"] == recommendations.item.nunique() / 40
    assert np.isnan(result.mae["popular"]) and "mae_new" not in result


def test_a_numeric_fold_column_is_not_a_criterion():
    assert evaluate(DATA.assign(group=1 + DATA.index % 3), "bias", fold_col="group", k=0, workers=1).about[
        "criteria"
    ] == tuple(CRITERIA)


@pytest.mark.usefixtures("cluster")
def test_evaluation_on_ray_gives_the_same_metrics_and_writes_a_report(tmp_path):
    data, models = DATA.rename(columns={"food": "<b>$food$"}), ["bias", "matchbox", "lazy"]
    settings = {"lazy": {"model": "bias", "user_shrink": 1e6}}
    result = evaluate(data, models, settings, folds=3, out=tmp_path)
    in_process = evaluate(data, models, settings, folds=3, workers=1)
    assert_frame_equal(*(run.table().drop(columns="fit_seconds") for run in (result, in_process)), atol=2e-3)
    lazy = json.loads((tmp_path / "results.json").read_text())["results"]["lazy"]["rmse"]
    assert (lazy["won"], lazy["p"] < 1e-6) == (0, True)
    assert (lazy["mean"], lazy["std"]) == pytest.approx(
        (np.mean(lazy["folds"]), np.std(lazy["folds"], ddof=1))
    )
    page = (tmp_path / "report.html").read_text()
    assert f"{lazy['mean']:.4f}" in page and "&lt;b&gt;$food$" in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    with pytest.raises(InputError, match=r"^Training of mf diverged"):
        evaluate(data, "mf", {"mf": {"learning_rate": 1e4}}, folds=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "time"}, "needs dates"),
        ({"fold_col": "absent"}, "no column 'absent'"),
        ({"folds": 1}, r"folds must be in \[2, 100\], got 1"),
        ({"test_share": 1.5}, r"test_share must be in \(0, 1\), got 1.5"),
        ({"k": -1}, "k must be at least 0, got -1"),
        ({"workers": 0}, "workers must be at least 1, got 0"),
        ({"split": "city"}, "split must be one of .*, got 'city'"),
        ({"split": "time", "fold_col": "part"}, "either fold_col or split"),
        ({"bundles": "bundle"}, "'models' cannot be given"),
        ({"settings": {"vae": {}}}, "settings has 'vae'"),
        ({"split": "items", "folds": 50}, "too few reviews"),
        ({"reference": "vae"}, "not among the models"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(DATA, "bias", **options)


def test_ranking_metrics_use_only_the_selected_event_kinds(tmp_path):
    events = generate_planted_events()
    pair = events.groupby(["user", "item"]).ngroup()
    events = events.assign(part=np.where(pair % 4, "train", "test"))
    train, test = events[events.part == "train"], events[events.part == "test"]
    model = train_quickly(train, "signals")
    for kinds, relevant in (((), test), ("Purchase", test[test.event == "purchase"])):
        result = evaluate(events, event=kinds, fold_col="part", k=5, workers=1, out=tmp_path)
        recommendations = model.recommend(relevant.user.unique(), k=5)
        hits = recommendations.merge(relevant[["user", "item"]].drop_duplicates())
        assert result.table().precision["signals"] == pytest.approx(len(hits) / len(recommendations))
        assert list(result.results) == ["signals", "popular"] and "rmse" not in result.table()
    assert "Only these kinds count: purchase" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"Unknown event kind 'buy'.*'view', 'purchase'"):
        evaluate(events, event="buy")


def test_random_folds_keep_a_pairs_events_and_its_review_together():
    folds = make_folds(
        read_reviews(generate_planted_reviews().train, events=generate_planted_events()), fold_count=3
    )
    for fold in range(3):
        train, test = (
            rows.to_pandas()[["user", "item"]] for rows in (folds.select_train(fold), folds.select_test(fold))
        )
        assert train.merge(test).empty and len(train) + len(test) == len(
            generate_planted_reviews().train
        ) + len(generate_planted_events())


@pytest.mark.parametrize(
    ("kinds", "expected_test_pairs", "train_count"), [((), ["a z", "b y"], 6), (("buy",), ["a y"], 5)]
)
def test_the_last_split_tests_each_users_last_row_and_trains_on_nothing_later(
    kinds, expected_test_pairs, train_count
):
    rows = [
        "a z view 5",
        "a x view 1",
        "a y view 2",
        "a y buy 3",
        "b x view 1",
        "b y view 1",
        "c x buy 1",
        "c x view 2",
    ]
    events = pd.DataFrame([row.split() for row in rows], columns=["user", "item", "event", "timestamp"])
    folds = make_folds(read_reviews(events), "last", kinds=kinds)
    train, test = folds.select_train(0).to_pandas(), folds.select_test(0).to_pandas()
    assert (test.user + " " + test.item).tolist() == expected_test_pairs and len(train) == train_count
    assert (
        train[["user", "item"]].merge(test).empty
        and train.merge(test, on="user").eval("time_x <= time_y").all()
    )
