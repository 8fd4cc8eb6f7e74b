"""Shared by the benchmarks: the command line, data sets, timing, metrics and output."""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import isolate_ray
from benchmarks.peers import RatingPeer
from deployments.cli.display import print_rows
from engine import evaluate
from engine.core.arrays import Array
from engine.evaluation import metrics


def parse_arguments(
    description: str | None, parts: Sequence[str] = (), **defaults: Any
) -> argparse.Namespace:
    """Isolate Ray, and return the parsed `data` directory, `--only` among `parts`, and options of `defaults`.

    `description` is the help text.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    isolate_ray()
    return parser.parse_args()


def load_dataset(directory: Path, name: str) -> pd.DataFrame:
    """Return the data set `name` in `directory`."""
    return pd.read_csv(directory / f"{name}.csv.gz", dtype={"user": str, "item": str})


def iterate_folds(reviews: pd.DataFrame, fold_count: int = 5) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield the training and test rows of the first `fold_count` folds in the `fold` column of `reviews`."""
    for fold in range(fold_count):
        yield reviews[reviews.fold != fold], reviews[reviews.fold == fold]


def split_train_test(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and test rows of `table`, by its `split` column, which they lose."""
    rows = table.drop(columns="split")
    return rows[table.split == "train"], rows[table.split == "test"]


def permute_ids_and_rows(reviews: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `reviews` shuffled and with new ids, drawn with `seed`. That changes the validation rows."""
    rng, permuted = np.random.default_rng(seed), reviews.sample(frac=1, random_state=seed)
    for column in ("user", "item"):
        codes, ids = pd.factorize(permuted[column])
        permuted[column] = rng.permutation(len(ids))[codes].astype(str)
    return permuted


def time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Return the result of `function` on `args` and `kwargs`, and the elapsed seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def print_results(title: str, rows: Sequence[Mapping[str, Any]], digits: int = 4) -> None:
    """Print `rows` as a table under `title`, with `digits` decimal digits."""
    print(f"\n{title}", flush=True)
    print_rows(rows, digits=digits)


def cross_validate_peer(fit: RatingPeer, reviews: pd.DataFrame, fold_count: int = 5) -> dict[str, float]:
    """Return the mean errors of another library's `fit` over the first `fold_count` folds of `reviews`."""
    rows = []
    for train_rows, test_rows in iterate_folds(reviews, fold_count):
        (means, stars), actual = fit(train_rows)(test_rows), test_rows.overall.to_numpy()
        mae, mae_stars = metrics.compute_mae(actual, means), metrics.compute_mae(actual, stars)
        rows.append({"rmse": metrics.compute_rmse(actual, means), "mae": mae, "mae_stars": mae_stars})
    return pd.DataFrame(rows).mean().to_dict()


def evaluate_variants(
    reviews: Any, variants: Mapping[str, Mapping[str, Any]], metric_names: Sequence[str], **options: Any
) -> list[dict[str, Any]]:
    """Return a row of `metric_names` for each of `variants`, from `evaluate` on `reviews` with `options`."""
    result = evaluate(reviews, list(variants), variants, **options)
    # ECE is pooled over the folds, because on one fold of a small data set it is mostly noise.
    ece = {
        name: metrics.compute_calibration_error(np.array(bins)) for name, bins in result.calibration.items()
    }
    table = result.table().assign(ece=pd.Series(ece, dtype=float))
    return table.reindex(columns=metric_names).reset_index().to_dict("records")


def measure_rmse(model: Any, test_rows: Any) -> float:
    """Return the RMSE of the Recommender `model` on `test_rows`, a DataFrame or an Arrow table."""
    return metrics.compute_rmse(test_rows["overall"].to_numpy(), model.predict(test_rows).overall.to_numpy())


def build_recommendations(users: pd.Index, items: pd.Index, top_items: Array) -> pd.DataFrame:
    """Return rows like those of `recommend`, from (U, k) `top_items`: indices into `items`, for `users`."""
    k = top_items.shape[1]
    ranks = np.tile(np.arange(1, k + 1), len(users))
    return pd.DataFrame({"user": users.repeat(k), "item": items[top_items.ravel()], "rank": ranks})


def compute_ndcg(recommendations: pd.DataFrame, test_rows: pd.DataFrame) -> dict[str, float]:
    """Return the NDCG@10 of `recommendations`, for the liked and for the loved items of `test_rows`."""
    ndcg = {}
    for name, min_rating in (("ndcg", 3), ("ndcg_loved", 4.5)):
        relevant = test_rows[test_rows.overall >= min_rating]
        counts = relevant.user.value_counts()
        matches = recommendations.merge(relevant[["user", "item"]])
        hits = np.zeros((len(counts), 10), bool)
        hits[counts.index.get_indexer(matches.user), matches["rank"] - 1] = True
        ndcg[name] = metrics.compute_mean(metrics.compute_ranking_metrics(hits, counts.to_numpy())["ndcg"])
    return ndcg


def compute_next_item_metrics(recommendations: pd.DataFrame, test_rows: pd.DataFrame) -> dict[str, float]:
    """Return the recall and NDCG of `recommendations`, where each user has one item in `test_rows`."""
    ranks, user_count = recommendations.merge(test_rows[["user", "item"]])["rank"], len(test_rows)
    return {"recall": len(ranks) / user_count, "ndcg": float((1 / np.log2(ranks + 1)).sum() / user_count)}
