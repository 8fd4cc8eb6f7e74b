"""NDCG@10 over the whole catalogue, for liked (3 or more) and loved (4.5 or more) items."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.common import (
    build_recommendations,
    compute_ndcg,
    evaluate_variants,
    load_dataset,
    print_results,
    split_train_test,
)
from benchmarks.peers import compute_als_scores, compute_ease_scores
from engine import read_reviews, train

_EASE_REGULARIZATION = {"topn_tripadvisor": 30, "topn_yahoo_movies": 200, "topn_beeradvocate": 700}
_ALS_REGULARIZATIONS = (3, 15, 50)  # the best on the test rows is reported, which favours ALS
_METRICS = ("ndcg", "ndcg_loved", "coverage")


def evaluate_models(data_directory: Path) -> None:
    """Print multicrit's NDCG on the data sets in `data_directory`."""
    rows: list[dict[str, Any]] = []
    run = partial(evaluate_variants, metric_names=_METRICS, fold_col="split", workers=1)
    for name in _EASE_REGULARIZATION:
        reviews = load_dataset(data_directory, name)
        extra_models: dict[str, Any] = {"implicit-mf": {}} if name == "topn_yahoo_movies" else {}
        results = run(reviews, {"hybrid": {}, "popular": {}, **extra_models})
        results += run(read_reviews(reviews, criteria=()), {"hybrid, no criteria": {"model": "hybrid"}})
        rows += [{"data": name, **row} for row in results]
    print_results("Ranking", rows)


def evaluate_peers(data_directory: Path) -> None:
    """Print the NDCG of ALS and EASE on the data sets in `data_directory`."""
    rows = []
    for name, ease_regularization in _EASE_REGULARIZATION.items():
        train_rows, test_rows = split_train_test(load_dataset(data_directory, name))
        (user, users), (item, items) = pd.factorize(train_rows.user), pd.factorize(train_rows.item)
        interactions = sparse.csr_array((np.ones(len(train_rows), np.float32), (user, item)))
        for label, compute_scores, regularization in (
            *(("implicit ALS", compute_als_scores, value) for value in _ALS_REGULARIZATIONS),
            ("EASE", compute_ease_scores, ease_regularization),
        ):
            scores = compute_scores(interactions, regularization)
            scores[user, item] = -np.inf
            top_items = np.array([np.argsort(-row)[:10] for row in scores])
            recommendations = build_recommendations(users, items, top_items)
            rows.append({"data": name, "model": label, **compute_ndcg(recommendations, test_rows)})
    best_rows = pd.DataFrame(rows).sort_values("ndcg").groupby(["data", "model"]).last().reset_index()
    print_results("Ranking by other libraries", best_rows.to_dict("records"))


def evaluate_short_histories(data_directory: Path) -> None:
    """Print NDCG for users with at most one earlier review, on tripadvisor in `data_directory`.

    The test set is the latest fifth, and recommendations are filtered to the city of the test review's hotel.
    """
    reviews = load_dataset(data_directory, "tripadvisor").drop(columns="fold")
    hotels = pd.read_csv(data_directory / "tripadvisor_hotels.csv", dtype=str)
    is_test = reviews.date > reviews.date.sort_values().iloc[int(0.8 * len(reviews))]
    train_rows, test_rows = reviews[~is_test], reviews[is_test].merge(hotels[["item", "city"]].dropna())
    test_rows = test_rows[test_rows.user.map(train_rows.user.value_counts()).fillna(0) <= 1]
    rows = []
    for label, name, time_col in (
        ("popular", "popular", None),
        ("hybrid", "hybrid", None),
        ("hybrid, no dates", "hybrid", ""),
    ):
        model = train(read_reviews(train_rows, items=hotels, time_col=time_col), name, progress=False)
        recommendations = pd.concat(
            model.recommend(city_rows.user.unique(), filter={"city": city}).assign(city=city)
            for city, city_rows in test_rows.groupby("city")
        )
        by_city = (
            frame.assign(user=frame.user + " in " + frame.city) for frame in (recommendations, test_rows)
        )
        rows.append({"model": label, **compute_ndcg(*by_city)})
    print_results(f"Users with at most one review, within a city: {len(test_rows):,} test reviews", rows)
