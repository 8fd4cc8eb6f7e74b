"""The papers' tables reproduced, with the figures that they report; and what features add to Matchbox."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import (
    cross_validate_peer,
    evaluate_variants,
    iterate_folds,
    load_dataset,
    parse_arguments,
    permute_ids_and_rows,
    print_results,
)
from benchmarks.peers import fit_surprise
from benchmarks.processes import profile_command
from engine import evaluate, read_reviews, train
from engine.evaluation.metrics import compute_mae
from engine.workflows.cluster import open_ray_session

# Nassar, Jafar and Rahhal's MAE on TripAdvisor, as third parties transcribe it.
_REPORTED_MAE = {
    "two-step-paper": 0.7552,
    "dnn": 0.7855,
    "mf": 0.8071,
    "bias": 0.8094,
    "item-knn": 0.8115,
    "SVDpp": 0.8222,
    "SlopeOne": 0.9160,
}
_METRICS = ("mae", "mae_stars", "rmse")


def _evaluate_two_step(data_directory: Path) -> None:
    reviews = load_dataset(data_directory, "tripadvisor")
    models = ["two-step-paper", "two-step", "dnn", "mf", "bias", "item-knn"]
    ablations: dict[str, Any] = {
        "no cold-start embedding": {"model": "two-step", "hide": 0, "shrink": 0},
        "no joint training": {"model": "two-step", "joint": False},
        "neither": {"model": "two-step", "hide": 0, "shrink": 0, "joint": False},
    }
    result = evaluate(reviews, [*models, *ablations], ablations, fold_col="fold", k=0)
    table = result.table()
    rows = table.loc[models, [*_METRICS, "fcp", "f1", "f2"]].reset_index().to_dict("records")
    for name in ("SVDpp", "SlopeOne"):
        rows.append({"model": name, **cross_validate_peer(partial(fit_surprise, name), reviews)})
    rows = [{**row, "reported mae": _REPORTED_MAE.get(row["model"])} for row in rows]
    print_results("The two-step paper's table, on tripadvisor", rows)
    columns = [*_METRICS, "mae_new", "mae_returning", "mae_stars_returning"]
    rows = table.loc[["two-step-paper", "two-step", *ablations], columns].reset_index().to_dict("records")
    for row in rows[1:]:
        row |= {f"folds won, {name}": result.results[row["model"]][name]["won"] for name in _METRICS[:2]}
    print_results("The ablation; folds are won against the paper's model", rows)


def _compare_worker_counts(data_directory: Path) -> None:
    rows = []
    with open_ray_session():
        for workers in (None, 2):
            errors = []
            for train_rows, test_rows in iterate_folds(load_dataset(data_directory, "tripadvisor")):
                predicted = train(train_rows, "two-step", workers=workers, progress=False).predict(test_rows)
                errors.append(compute_mae(test_rows.overall.to_numpy(), predicted.overall.to_numpy()))
            by_fold = {f"fold {fold}": error for fold, error in enumerate(errors)}
            rows.append({"workers": workers or "one process", **by_fold, "mean": np.mean(errors)})
    print_results("two-step's MAE on tripadvisor", rows)


def _evaluate_vae(data_directory: Path) -> None:
    reviews = load_dataset(data_directory, "yahoo_movies_5")
    variants: dict[str, Any] = {name: {} for name in ("vae", "autoencoder", "item-knn", "mf", "bias")}
    variants["item mean"] = {"model": "bias", "user_shrink": 1e9, "item_shrink": 1e-3}
    rows = evaluate_variants(reviews, variants, _METRICS, fold_col="fold", k=0)
    rows.append({"model": "Fraihat and others, as reported", "mae": 0.6038, "rmse": 0.7085})
    print_results("yahoo_movies_5", rows)


def _evaluate_vae_permutations(data_directory: Path) -> None:
    reviews, rows = load_dataset(data_directory, "yahoo_movies_5"), []
    for seed in range(3):
        permuted = permute_ids_and_rows(reviews, seed)
        [row] = evaluate_variants(permuted, {"vae": {}}, _METRICS, fold_col="fold", k=0, workers=1)
        rows.append(row | {"seed": seed})
    print_results("yahoo_movies_5, with ids and rows permuted", rows)


def _evaluate_matchbox_features(data_directory: Path) -> None:
    datasets = {
        "restaurants.csv": {"users": "restaurants_users.csv", "items": "restaurants_items.csv"},
        "itm_rec.csv.gz": {"users": "itm_rec_users.csv"},
        "tripadvisor.csv.gz": {"items": "tripadvisor_hotels.csv"},
    }
    variants: dict[str, Any] = {
        "with features": {"model": "matchbox"},
        "without": {"model": "matchbox", "features": False},
    }
    rows = []
    for file, side_files in datasets.items():
        paths = {side: data_directory / side_file for side, side_file in side_files.items()}
        reviews = read_reviews(data_directory / file, users=paths.get("users"), items=paths.get("items"))
        for side in paths:
            result = evaluate(
                reviews, list(variants), variants, split=side, k=0, reference="without", workers=1
            )
            test = {key: result.results["with features"]["rmse"][key] for key in ("won", "p")}
            rows.append(
                {"data": file.split(".")[0], "held out": side, **result.table().rmse.to_dict(), **test}
            )
    print_results("matchbox's RMSE over 5 folds", rows)


def _measure_vae_memory(data_directory: Path) -> None:
    reviews = data_directory / "beeradvocate.csv.gz"
    with tempfile.TemporaryDirectory() as directory:
        usage = profile_command("train", reviews, "--model", "vae", "--out", f"{directory}/vae")
    print_results("vae on beeradvocate", [{"seconds": usage.seconds, "peak GB": usage.peak_gb}], 2)


PARTS = {
    "two-step": _evaluate_two_step,
    "two-workers": _compare_worker_counts,
    "vae": _evaluate_vae,
    "vae-renamed": _evaluate_vae_permutations,
    "vae-memory": _measure_vae_memory,
    "features": _evaluate_matchbox_features,
}

if __name__ == "__main__":
    options = parse_arguments(__doc__, list(PARTS))
    for part in options.only:
        PARTS[part](options.data)
