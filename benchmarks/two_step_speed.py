"""Seconds until `two-step` converges, against a plain PyTorch loop over the same model.

The plain loop has a DataLoader over tensors, dense Adam and batches of 512. Both train on the same rows,
go through the same phases and stop on the same validation rows, on the same cores. multicrit is timed until
it stops early; the plain loop only until it first comes within 0.5% of multicrit's best error.
"""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.common import iterate_folds, load_dataset, parse_arguments, print_results
from benchmarks.plain_loop import PlainLoop
from engine import read_reviews
from engine.core.communicator import Communicator
from engine.data.prepare import prepare_in_process
from engine.models.neural.two_step import TwoStep
from engine.training.base import TrainContext, Trainer
from engine.training.loop import TrainingLoop
from engine.training.progress import Progress
from engine.training.validation import split_validation_rows
from engine.workflows.worker import compute_statistics, create_shard


class PlainTwoStep(TwoStep):
    @classmethod
    def create_trainer(cls, settings: Any, context: TrainContext) -> Trainer:
        """See `Trainable.create_trainer`."""
        return PlainLoop(cls, settings, context)


def _record_learning_curve(
    model_class: type[TwoStep], context: TrainContext
) -> tuple[list[tuple[float, float]], float]:
    """Return (seconds, validation MAE) after each epoch of the last phase, and the total seconds."""
    settings, points, start = model_class.Settings(refit=False), [], time.perf_counter()

    def record_epoch(progress: Progress) -> None:
        if progress.note.startswith("MAE"):
            points.append((time.perf_counter() - start, float(progress.note.split()[1])))

    TrainingLoop(model_class, settings, context, record_epoch).run(
        split_validation_rows(context, settings.validation, 0)
    )
    return points, time.perf_counter() - start


def main() -> None:
    options = parse_arguments(__doc__, device="cpu", seeds=3)
    reviews = read_reviews(next(iterate_folds(load_dataset(options.data, "tripadvisor")))[0])
    encoding, loaded = prepare_in_process(reviews, reviews.clean())
    rows = loaded.rows
    shape = compute_statistics(create_shard(encoding, loaded, range(rows.user_count), False), Communicator())
    torch.optim.Adam([torch.zeros(1, device=options.device)])  # triggers torch's lazy imports
    results = []
    for seed in range(options.seeds):
        context = replace(TrainContext(rows, shape, Communicator()), seed=seed, device=options.device)
        (curve, seconds), (plain_curve, _) = (
            _record_learning_curve(TwoStep, context),
            _record_learning_curve(PlainTwoStep, context),
        )
        best, plain_best = (min(error for _, error in points) for points in (curve, plain_curve))
        plain_seconds = next(
            elapsed for elapsed, error in plain_curve if error <= max(1.005 * best, plain_best)
        )
        row = {"MAE": best, "seconds": seconds, "plain, MAE": plain_best, "plain, s": plain_seconds}
        results.append({"seed": seed, **row, "speed-up": plain_seconds / seconds})
    print_results(f"two-step on tripadvisor without fold 0, {options.device}", results, 3)
    print(f"Median speed-up: {np.median([row['speed-up'] for row in results]):.1f}")


if __name__ == "__main__":
    main()
