"""NDCG over the whole catalogue, with default settings."""

from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.common import (
    compute_next_item_metrics,
    evaluate_variants,
    load_dataset,
    print_results,
    split_train_test,
)
from benchmarks.synthetic import generate_sequences
from engine import read_reviews, train

# By data set: the file of its item table, and options for `evaluate`.
_DATASETS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "next_beauty": ("next_beauty_items.csv.gz", {}),
    "next_toys": ("next_toys_items.csv.gz", {}),
    "topn_gowalla": (None, {"k": 20}),
    "dated_hotels": ("tripadvisor_hotels.csv", {}),
    "dated_toys": (None, {}),
    "events_shop": (None, {}),
    "events_books": (None, {"liked": 0}),
    "topn_tripadvisor": (None, {}),
    "topn_yahoo_movies": (None, {}),
    "topn_beeradvocate": (None, {}),
}
_METRICS = ("ndcg_returning", "ndcg_loved", "coverage", "popularity_bias", "top_item_share", "fit_seconds")


def evaluate_datasets(data_directory: Path, names: list[str]) -> None:
    """Print `hybrid`'s ranking metrics on the data sets `names` in `data_directory`; with none, on all."""
    rows = []
    for name in names or _DATASETS:
        items, options = _DATASETS[name]
        reviews = read_reviews(load_dataset(data_directory, name), items=items and data_directory / items)
        [row] = evaluate_variants(reviews, {"hybrid": {}}, _METRICS, fold_col="split", workers=1, **options)
        rows.append({"data": name} | {metric: row[metric] for metric in _METRICS})
    print_results("NDCG of users who have a training history", rows)


def evaluate_published_protocol(data_directory: Path) -> None:
    """Print next-item metrics on the sets in `data_directory`, as the published sequence models measure them.

    There are no item tags. Each user's second-last item is not trained on, but is part of the query.
    """
    rows = []
    for name in ("next_beauty", "next_toys"):
        train_rows, test_rows = split_train_test(load_dataset(data_directory, name).sort_values("time"))
        second_last = train_rows.groupby("user").tail(1)
        model = train(train_rows.drop(second_last.index), progress=False)
        recommendations = (model.recommend(row.user, events=[row.item]) for row in second_last.itertuples())
        rows.append({"data": name, **compute_next_item_metrics(pd.concat(recommendations), test_rows)})
    print_results("Under the published protocol", rows)


def evaluate_long_sequences() -> None:
    """Print next-item metrics on synthetic sequences of 165 items, with and without timestamps."""
    table = generate_sequences(6000, 3500, 165)
    is_last = table.time == table.time.max()
    rows = []
    for label, time_col in (("with timestamps", None), ("without", "")):
        model = train(read_reviews(table[~is_last], time_col=time_col), progress=False)
        rows.append(
            {"model": label, **compute_next_item_metrics(model.recommend(model.users), table[is_last])}
        )
    print_results("Long sequences", rows)
