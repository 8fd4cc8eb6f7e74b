"""Tuning `mf` on beeradvocate, against Surprise's RandomizedSearchCV over SVD, each on every core.

Both cross-validate on five folds of the reviews outside fold 0, refit their best settings and are scored on
fold 0.
"""

import tempfile

from benchmarks.common import (
    iterate_folds,
    load_dataset,
    measure_rmse,
    parse_arguments,
    print_results,
    time_call,
)
from benchmarks.peers import fit_surprise, tune_surprise
from engine import Recommender
from engine.evaluation.metrics import compute_rmse
from tuning import tune


def main() -> None:
    options = parse_arguments(__doc__, trials=10, peer_trials=40)
    train_rows, test_rows = next(iterate_folds(load_dataset(options.data, "beeradvocate")))
    with tempfile.TemporaryDirectory() as out:
        _, seconds = time_call(tune, train_rows, out, "mf", trials=options.trials)
        rmse = measure_rmse(Recommender.load(f"{out}/bundle"), test_rows)
    rows = [{"search": "multicrit tune", "trials": options.trials, "seconds": seconds, "RMSE": rmse}]
    print_results("Intermediate result", rows)
    predict, seconds = time_call(
        lambda: fit_surprise("SVD", train_rows, **tune_surprise(train_rows, options.peer_trials))
    )
    rmse = compute_rmse(test_rows.overall.to_numpy(), predict(test_rows)[0])
    rows.append({"search": "Surprise", "trials": options.peer_trials, "seconds": seconds, "RMSE": rmse})
    print_results("The search and the refit", rows)


if __name__ == "__main__":
    main()
