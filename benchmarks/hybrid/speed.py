"""Seconds from a loaded table to a saved bundle."""

import tempfile
from pathlib import Path

from benchmarks.common import iterate_folds, load_dataset, measure_rmse, print_results, time_call
from benchmarks.peers import fit_myfm
from engine import train
from engine.evaluation.metrics import compute_rmse


def compare_with_myfm(data_directory: Path) -> None:
    """Print the training times of multicrit and myFM on the data sets in `data_directory`, without imports.

    myFM has no retriever, so the rating model is also timed with the trivial retriever `popular`.
    """
    warm_up_rows = load_dataset(data_directory, "itm_rec")
    train(warm_up_rows, progress=False)
    fit_myfm(warm_up_rows)
    rows = []
    for name in ("yahoo_movies", "tripadvisor", "beeradvocate"):
        train_rows, test_rows = next(iterate_folds(load_dataset(data_directory, name)))
        with tempfile.TemporaryDirectory() as out:
            model, seconds = time_call(train, train_rows, retriever="popular", out=f"{out}/a", progress=False)
            _, total_seconds = time_call(train, train_rows, out=f"{out}/b", progress=False)
        predict_myfm, myfm_seconds = time_call(fit_myfm, train_rows)
        rows.append(
            {
                "data": name,
                "rating model, s": seconds,
                "with the retriever, s": total_seconds,
                "myFM, s": myfm_seconds,
                "speed-up": myfm_seconds / seconds,
                "RMSE": measure_rmse(model, test_rows),
                "RMSE of myFM": compute_rmse(test_rows.overall.to_numpy(), predict_myfm(test_rows)[0]),
            }
        )
    print_results("Training without fold 0", rows)
