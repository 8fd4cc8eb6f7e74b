"""The throughput of recommending, predicting and reading, against other libraries. Figures are medians."""

import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute
import pyarrow.csv
from scipy import sparse

from benchmarks.common import (
    build_recommendations,
    compute_ndcg,
    iterate_folds,
    load_dataset,
    print_results,
    split_train_test,
    time_call,
)
from benchmarks.peers import fit_als, fit_surprise
from benchmarks.processes import profile_command
from benchmarks.synthetic import generate_long_tailed_reviews
from engine import read_reviews, train
from engine.data.prepare import prepare_in_process
from engine.evaluation.metrics import compute_rmse


def time_interleaved(*calls: Callable[[], Any], rounds: int = 5) -> list[float]:
    """Return the median seconds of each of `calls` over interleaved `rounds`, after one warm-up round."""

    def time_when_idle(call: Callable[[], Any]) -> float:
        time.sleep(0.3)  # BLAS and OpenMP threads spin after a call, which would slow the next one
        return time_call(call)[1]

    return list(np.median([[time_when_idle(call) for call in calls] for _ in range(rounds + 1)][1:], 0))


def measure_recommendations(data_directory: Path) -> None:
    """Print top-10 throughput against ALS, and CLI start-up, on topn_beeradvocate in `data_directory`."""
    from threadpoolctl import threadpool_limits

    train_rows, test_rows = split_train_test(load_dataset(data_directory, "topn_beeradvocate"))
    (user, users), (item, items) = pd.factorize(train_rows.user), pd.factorize(train_rows.item)
    interactions = sparse.csr_matrix((np.ones(len(train_rows), np.float32), (user, item)))
    model, als = train(train_rows, progress=False), fit_als(interactions, 50)
    ids, indices = list(users), np.arange(len(users))

    def recommend_with_als(thread_count: int) -> Any:
        with threadpool_limits(thread_count, "blas"):
            return als.recommend(indices, interactions, 10)[0]

    model_seconds, *als_seconds = time_interleaved(
        lambda: model.recommend(ids), lambda: recommend_with_als(1), lambda: recommend_with_als(2)
    )
    als_recommendations = build_recommendations(users, items, recommend_with_als(1))
    model_latencies = [time_call(model.recommend, ids[index])[1] for index in indices[::10]]
    als_latencies = [time_call(als.recommend, index, interactions[index], 10)[1] for index in indices[::10]]
    rows = [
        {
            "model": name,
            "users/s": round(len(ids) / seconds),
            **compute_ndcg(recommendations, test_rows),
            "one user, ms": 1e3 * np.median(latencies),
        }
        for name, seconds, recommendations, latencies in (
            ("hybrid", model_seconds, model.recommend(ids), model_latencies),
            ("implicit ALS", min(als_seconds), als_recommendations, als_latencies),
        )
    ]
    print_results("Top 10 for every user of topn_beeradvocate", rows)
    with tempfile.TemporaryDirectory() as bundle:
        model.save(bundle)
        query_users = iter(ids[::500])
        help_seconds, recommend_seconds = time_interleaved(
            lambda: profile_command("--help"),
            lambda: profile_command("recommend", bundle, "--user", next(query_users)),
            rounds=9,
        )
    print_results(
        "Whole processes, seconds", [{"--help": help_seconds, "recommend --user": recommend_seconds}], 2
    )


def _measure_predictions(data_directory: Path) -> None:
    train_rows, test_rows = next(iterate_folds(load_dataset(data_directory, "beeradvocate")))
    columns = {
        name: test_rows[name].sample(10**6, replace=True, random_state=seed).array
        for seed, name in enumerate(["user", "item"])
    }
    pairs, predict_svd = pd.DataFrame(columns), fit_surprise("SVD", train_rows)
    predictors: dict[str, Callable[[pd.DataFrame], Any]] = {
        "Surprise SVD": lambda table: predict_svd(table)[0]
    }
    for name in ("hybrid", "mf", "bias"):
        predictors[name] = partial(
            lambda model, table: model.predict(table).overall, train(train_rows, name, progress=False)
        )
    durations = time_interleaved(*(partial(predict, pairs) for predict in predictors.values()), rounds=3)
    rows = [
        {
            "model": name,
            "pairs/s": round(len(pairs) / seconds),
            "speed-up over Surprise": durations[0] / seconds,
            "RMSE": compute_rmse(test_rows.overall.to_numpy(), np.asarray(predict(test_rows))),
        }
        for (name, predict), seconds in zip(predictors.items(), durations, strict=True)
    ]
    print_results(f"Predicting {len(pairs):,} pairs of beeradvocate", rows)


def _measure_reading(data_directory: Path) -> None:
    logging.getLogger("multicrit").setLevel(logging.ERROR)
    table, rows = generate_long_tailed_reviews(5_000_000, 500_000, 50_000), []
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "reviews.csv")

        def read_with_pyarrow() -> None:
            parsed = pyarrow.csv.read_csv(file)
            parsed["user"].dictionary_encode(), parsed["item"].dictionary_encode()

        def read_and_prepare() -> None:
            prepare_in_process(reviews := read_reviews(file), reviews.clean())

        for label, prefix in (("text", "id"), ("numeric", "")):
            ids = {
                name: pyarrow.compute.binary_join_element_wise(prefix, table[name].cast("string"), "")
                for name in ("user", "item")
            }
            renamed = pyarrow.table({name: ids.get(name, table[name]) for name in table.column_names})
            pyarrow.csv.write_csv(renamed, file, pyarrow.csv.WriteOptions(quoting_style="none"))
            baseline, cleaning, total = time_interleaved(
                read_with_pyarrow, lambda: read_reviews(file).clean(), read_and_prepare, rounds=3
            )
            rows.append(
                {
                    "ids": label,
                    "pyarrow": baseline,
                    "read and cleaned": cleaning,
                    "also validated, encoded and sorted": total,
                    "ratio": total / baseline,
                }
            )
    print_results("5 million CSV rows, seconds", rows, 2)


PARTS = {"lists": measure_recommendations, "predictions": _measure_predictions, "reading": _measure_reading}
