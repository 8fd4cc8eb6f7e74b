"""Query features on beeradvocate: fold-in, criterion weights, candidate recall, and an update."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import compute_ndcg, load_dataset, print_results, time_call
from engine import Recommender, train, update
from engine.evaluation.metrics import compute_rmse

_HELD_OUT_USER_COUNT = 1200
_GROUP_COUNT = 3  # the model is retrained once for each group of held-out users
_FOLD_IN_RATING_COUNT = 10
_CRITERIA = ["c1", "c2", "c3", "c4"]


def evaluate_queries(data_directory: Path) -> None:
    """Print every result of this module, for beeradvocate in `data_directory`."""
    reviews = load_dataset(data_directory, "beeradvocate").sample(frac=1, random_state=0)
    counts = reviews.user.value_counts()
    held_out_users = (
        counts[counts >= 2 * _FOLD_IN_RATING_COUNT].sample(_HELD_OUT_USER_COUNT, random_state=0).index
    )
    is_held_out = reviews.user.isin(held_out_users)
    held_out_rows, train_rows = reviews[is_held_out], reviews[~is_held_out]
    is_folded_in = held_out_rows.groupby("user").cumcount() < _FOLD_IN_RATING_COUNT
    fold_in_rows, test_rows = held_out_rows[is_folded_in], held_out_rows[~is_folded_in]
    model, retrained = train(train_rows, progress=False), dict[str, Recommender]()
    for group in (held_out_users[offset::_GROUP_COUNT] for offset in range(_GROUP_COUNT)):
        extended_rows = pd.concat([train_rows, fold_in_rows[fold_in_rows.user.isin(group)]])
        retrained |= dict.fromkeys(group, train(extended_rows, progress=False))
    _evaluate_fold_in(model, retrained, fold_in_rows, test_rows[test_rows.item.isin(model.items)])
    _evaluate_weights(retrained[group[0]], list(group), test_rows)
    users = model.users[::20]
    exhaustive = model.recommend(users, min={"overall": 1})[["user", "item"]]
    recall = len(exhaustive.merge(model.recommend(users))) / len(exhaustive)
    print(f"Candidate retrieval recalls {recall:.2%} of the exhaustive top 10")
    with tempfile.TemporaryDirectory() as bundle:
        model.save(bundle)
        _, seconds = time_call(update, bundle, reviews=held_out_rows)
    print(f"update adds {len(held_out_rows):,} reviews in {seconds:.1f} s")


def _evaluate_fold_in(
    model: Recommender, retrained: dict[str, Recommender], fold_in_rows: pd.DataFrame, test_rows: pd.DataFrame
) -> None:
    recommendations: dict[str, list[pd.DataFrame]] = {"cold start": [], "folded in": [], "retrained": []}
    predictions: dict[str, list[pd.DataFrame]] = {method: [] for method in recommendations}
    latencies, test_items = [], test_rows.groupby("user").item.agg(list)
    for user, user_rows in fold_in_rows.groupby("user"):
        ratings = [
            {"item": row["item"], "overall": row["overall"], "criteria": {c: row[c] for c in _CRITERIA}}
            for row in user_rows.to_dict("records")
        ]
        methods: dict[str, tuple[Recommender, dict[str, Any]]] = {
            "cold start": (model, {"exclude": list(user_rows.item)}),
            "folded in": (model, {"ratings": ratings}),
            "retrained": (retrained[user], {}),
        }
        for method, (recommender, query) in methods.items():
            top_items, seconds = time_call(recommender.recommend, user, **query)
            recommendations[method].append(top_items)
            items = test_items[user]
            predictions[method].append(recommender.recommend(user, k=len(items), only=items, **query))
            if method == "folded in":
                latencies.append(seconds)
    rows: list[dict[str, Any]] = []
    for method in recommendations:
        joined = test_rows.merge(pd.concat(predictions[method]), on=["user", "item"])
        rmse = compute_rmse(joined.overall_x.to_numpy(), joined.overall_y.to_numpy())
        ndcg = compute_ndcg(pd.concat(recommendations[method]), test_rows)["ndcg"]
        rows.append({"method": method, "rmse": rmse, "ndcg": ndcg})
    cold, folded, full = rows
    shares = {name: (folded[name] - cold[name]) / (full[name] - cold[name]) for name in ("rmse", "ndcg")}
    title = f"{_HELD_OUT_USER_COUNT} held-out users send {_FOLD_IN_RATING_COUNT} ratings"
    print_results(title, [*rows, {"method": "share of the gain", **shares}])
    p50, p99 = 1e3 * np.quantile(latencies, [0.5, 0.99])
    print(f"A query with fold-in takes {p50:.2f} ms (p99 {p99:.2f})")


def _evaluate_weights(model: Recommender, users: list[str], test_rows: pd.DataFrame) -> None:
    """Print the weighted criterion's mean over the recommended items, as predicted and in `test_rows`."""
    rows = []
    for weight in (0, 1, 2, 5):
        row: dict[str, float] = {"weight": weight}
        for name in _CRITERIA:
            recommendations = model.recommend(users, weights={name: weight})
            row[f"{name} predicted"] = recommendations[f"criteria.{name}"].mean()
            row[f"{name} held out"] = recommendations[["user", "item"]].merge(test_rows)[name].mean()
        rows.append(row)
    print_results("Raising one criterion's weight", rows, 3)
