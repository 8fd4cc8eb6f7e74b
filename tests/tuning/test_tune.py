import json
import os
import signal
import subprocess

import pandas as pd
import pytest
import yaml

from engine import InputError, Recommender, read_reviews
from engine.evaluation.splits import make_folds, make_nested_folds
from engine.workflows.config import TrainConfig
from tests.commands import COMMAND, run_cli
from tests.deployments.servers import wait_until
from tests.planted import (
    MODEL_CLASSES,
    generate_planted_events,
    generate_planted_reviews,
    has_same_weights,
    train_quickly,
)
from tuning import tune
from tuning.search_space import SearchSpace

REVIEWS = generate_planted_reviews().train


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_both_ends_of_every_models_space_train(name):
    space = SearchSpace(
        name, TrainConfig.from_settings(name).get_search_space(ratings=True, lists=False), {}, None
    )
    for end, index in (("low", 0), ("high", -1)):
        settings = {
            key: spec[index] if isinstance(spec, list) else spec[end] for key, spec in space.ranges.items()
        }
        assert len(train_quickly(generate_planted_reviews(60, 20).train, name, settings).recommend()) == 10


def test_the_search_never_sees_the_held_out_rows():
    outer, inner = make_nested_folds(make_folds(read_reviews(REVIEWS)), 4, 0)
    held_out, searched = (set(table["order"].to_pylist()) for table in (outer.select_test(0), inner.table))
    assert not held_out & searched and len(held_out) + len(searched) == len(REVIEWS)
    assert sum(inner.select_test(fold).num_rows for fold in range(4)) == len(searched)


@pytest.mark.usefixtures("cluster")
def test_a_sweep_improves_bad_settings_stops_weak_trials_and_writes_its_results(tmp_path):
    space = {"user_shrink": {"low": 0.5, "high": 5000, "log": True}, "item_shrink": None}
    sweep = tune(REVIEWS, tmp_path, "bias", space=space, trials=14)
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert len(trials) == 14 and set(trials.status) == {"defaults", "finished", "stopped"}
    assert sweep.settings["user_shrink"] < 5 and sweep.held_out_best < sweep.held_out_defaults
    assert sweep.held_out_p < 0.01 and "improvement is significant" in str(sweep)
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())
    assert best == sweep.settings and trials.rmse[trials.winner].tolist() == [
        trials.rmse[trials.folds == 5].min()
    ]
    assert has_same_weights(
        Recommender.load(tmp_path / "bundle"), train_quickly(REVIEWS, "bias", best, short=False)
    )
    assert f"{sweep.held_out_best:.4f}" in (tmp_path / "report.html").read_text()
    for other in ({"reviews": REVIEWS.assign(food=3)}, {"metric": "mae"}):
        with pytest.raises(InputError, match="other reviews or options"):
            tune(**{"reviews": REVIEWS, "out": tmp_path, "model": "bias", "space": space, **other})


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_diverging_trial_fails_alone_under_a_ranking_metric(tmp_path):
    space = dict.fromkeys(MODEL_CLASSES["implicit-mf"].search_space) | {"learning_rate": [0.03, 1e6]}
    trials = pd.DataFrame(
        tune(REVIEWS, tmp_path, "implicit-mf", {"epochs": 1}, space=space, trials=7, folds=2).table()
    )
    failed = trials.status == "failed"
    assert failed.any() and (failed == (trials.learning_rate == "1e+06")).all()
    assert trials.error[failed].str.contains("diverged").all() and (trials.ndcg[~failed] > 0).all()


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_a_ranking_metric_searches_the_retriever_of_a_rating_model(tmp_path):
    sweep = tune(
        generate_planted_reviews().test,
        tmp_path,
        "bias",
        events=generate_planted_events(),
        metric="ndcg",
        trials=3,
        folds=2,
    )
    assert {f"retriever.{name}" for name in MODEL_CLASSES["signals"].search_space} < sweep.space.keys()
    settings = sweep.trial_log.trials[-1].settings
    used = train_quickly(REVIEWS, "bias", settings).describe()["retriever"]["settings"]
    assert all(used[name] == settings[f"retriever.{name}"] for name in MODEL_CLASSES["signals"].search_space)
    assert Recommender.load(tmp_path / "bundle").describe()["training"]["events"] == len(
        generate_planted_events()
    )


@pytest.mark.usefixtures("cluster")
def test_a_retriever_is_tuned_and_validated_on_a_ranking_metric(tmp_path):
    assert tune(REVIEWS, tmp_path, "popular", {"validation": 0.2}, trials=1, folds=2).metric == "ndcg"
    assert Recommender.load(tmp_path / "bundle").describe()["training"]["validation_rank"] > 0
    with pytest.raises(InputError, match=r"popular predicts no ratings.*'ndcg'"):
        tune(REVIEWS, tmp_path / "other", "popular", metric="rmse")


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_without_repeating_its_trials(tmp_path):
    REVIEWS.to_csv(tmp_path / "reviews.csv", index=False)
    command = ["tune", tmp_path / "reviews.csv", "--out", tmp_path / "out", "--model", "bias", "--folds", 2]

    def read_trials():
        file = tmp_path / "out/trials.json"
        return json.loads(file.read_text())["trials"] if file.exists() else []

    with subprocess.Popen(
        [*COMMAND, *map(str, command), "--trials", "5000"], start_new_session=True
    ) as process:
        try:
            wait_until(lambda: len(read_trials()) >= 4)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait() != 0
    before = read_trials()
    completed = run_cli(*command, "--trials", len(before) + 2)
    assert completed.returncode == 0 and completed.stdout.startswith("bias: rmse"), completed.stderr
    assert read_trials()[:-2] == before


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"depth": [1]}, "depth: unknown name"),
        ({"user_shrink": {"low": 5, "high": 1}}, "low below"),
        ({"user_shrink": [-1]}, "greater than 0"),
        ({"user_shrink": 3}, "list of choices"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(tmp_path, space, message):
    with pytest.raises(InputError, match=message):
        tune(REVIEWS, tmp_path, "bias", space=space)


@pytest.mark.parametrize("name", ["trials", "workers", "trial_workers", "gpu_share", "folds"])
def test_a_parameter_out_of_range_is_named_with_its_value(tmp_path, name):
    with pytest.raises(InputError, match=f"^{name} must be .*, got 0"):
        tune(REVIEWS, tmp_path, "bias", **{name: 0})
