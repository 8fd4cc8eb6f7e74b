"""Rating errors under temporal splits, on cold-start items, under permutations and on small samples."""

from functools import partial
from pathlib import Path

from benchmarks.common import (
    evaluate_variants,
    load_dataset,
    measure_rmse,
    permute_ids_and_rows,
    print_results,
    split_train_test,
)
from engine import read_reviews, train

_train_rating_model = partial(train, retriever="popular", progress=False)
_evaluate_ratings = partial(evaluate_variants, k=0, workers=1)


def evaluate_temporal_split(data_directory: Path) -> None:
    """Print the errors on the latest fifth of the dated data sets in `data_directory`."""
    variants = {"bias": {}, "hybrid, no drift": {"model": "hybrid", "drift": False}, "hybrid": {}}
    rows = []
    for name, items in {
        "dated_hotels": data_directory / "tripadvisor_hotels.csv",
        "dated_toys": None,
    }.items():
        reviews = read_reviews(load_dataset(data_directory, name), items=items)
        results = _evaluate_ratings(reviews, variants, ("rmse", "mae_stars", "ece"), fold_col="split")
        rows += [{"data": name, **row} for row in results]
    print_results("The latest fifth", rows)


def evaluate_cold_start_items(data_directory: Path) -> None:
    """Print the errors on hotels with no training review, on tripadvisor in `data_directory`."""
    hotels = data_directory / "tripadvisor_hotels.csv"
    reviews = read_reviews(load_dataset(data_directory, "tripadvisor"), items=hotels)
    print_results(
        "Cold-start hotels", _evaluate_ratings(reviews, {"hybrid": {}}, ("rmse", "ece"), split="items")
    )


def evaluate_permutations(data_directory: Path) -> None:
    """Print the range of RMSE over permutations of the ids and rows of dated_toys in `data_directory`."""
    reviews, errors = load_dataset(data_directory, "dated_toys"), []
    for seed in range(4):
        train_rows, test_rows = split_train_test(permute_ids_and_rows(reviews, seed))
        errors.append(measure_rmse(_train_rating_model(train_rows), test_rows))
    print_results("Four permutations of dated_toys", [{"min rmse": min(errors), "max rmse": max(errors)}])


def evaluate_small_samples(data_directory: Path) -> None:
    """Print RMSE after training on 6,000 reviews of 400 items, from the data sets in `data_directory`."""
    rows = []
    for name in ("dated_toys", "tripadvisor", "yahoo_movies_5", "beeradvocate"):
        reviews = load_dataset(data_directory, name).drop(columns=["date", "fold", "split"], errors="ignore")
        items = reviews.item.value_counts()[:3000].sample(400, random_state=1).index
        reviews = reviews[reviews.item.isin(items)].sample(frac=1, random_state=1)
        train_rows, test_rows = reviews[:6000], reviews[6000:26_000]
        errors = {
            model: measure_rmse(_train_rating_model(train_rows, model), test_rows)
            for model in ("bias", "mf", "item-knn", "matchbox", "hybrid")
        }
        rows.append({"data": name, "reviews per user": train_rows.user.value_counts().median(), **errors})
    print_results("RMSE on small samples", rows)
