"""Rating errors over each data set's `fold` column; fold 0 only for beeradvocate."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import (
    cross_validate_peer,
    evaluate_variants,
    iterate_folds,
    load_dataset,
    print_results,
)
from benchmarks.peers import RatingPeer, fit_myfm, fit_surprise
from engine import read_reviews, train

_FOLD_COUNTS = {"itm_rec": 5, "yahoo_movies_5": 5, "yahoo_movies": 5, "tripadvisor": 5, "beeradvocate": 1}
_METRICS = ("rmse", "mae_stars", "log_loss", "ece")


def evaluate_models(data_directory: Path) -> None:
    """Print multicrit's errors on the data sets in `data_directory`."""
    rows: list[dict[str, Any]] = []
    run = partial(evaluate_variants, metric_names=_METRICS, fold_col="fold", k=0, workers=1)
    for name, fold_count in _FOLD_COUNTS.items():
        reviews = load_dataset(data_directory, name)
        if fold_count == 1:
            reviews["fold"] = reviews.fold.map(lambda fold: "train" if fold else "test")
        results = run(reviews, {"hybrid": {}, "matchbox": {}})
        results += run(read_reviews(reviews, criteria=()), {"hybrid, no criteria": {"model": "hybrid"}})
        rows += [{"data": name, **row} for row in results]
    print_results("Rating prediction", rows)


def evaluate_peers(data_directory: Path) -> None:
    """Print the errors of Surprise and myFM on the data sets in `data_directory`."""
    peers: dict[str, RatingPeer] = {
        "Surprise baseline": partial(fit_surprise, "BaselineOnly"),
        "Surprise SVD": partial(fit_surprise, "SVD"),
        "myFM": fit_myfm,
    }
    rows = [
        {"data": name, "model": label, **cross_validate_peer(fit, load_dataset(data_directory, name), count)}
        for name, count in _FOLD_COUNTS.items()
        for label, fit in peers.items()
    ]
    print_results("Rating prediction by other libraries", rows)


def evaluate_aggregation(data_directory: Path) -> None:
    """Print the error of the overall rating given the true criteria, on the data sets in `data_directory`."""
    rows = []
    for name in ("tripadvisor", "yahoo_movies", "beeradvocate"):
        train_rows, test_rows = next(iterate_folds(load_dataset(data_directory, name)))
        model = train(train_rows, retriever="popular", progress=False)
        predicted = model.predict(test_rows, given_criteria=True)
        rmse = ((predicted.overall - test_rows.overall.to_numpy()) ** 2).mean() ** 0.5
        rows.append({"data": name, "rmse": rmse, "mean std": (predicted["std"] ** 2).mean() ** 0.5})
    print_results("The overall rating of fold 0, given the true criteria", rows)
