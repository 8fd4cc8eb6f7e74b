"""Checks and times training on a GPU. Every part runs, whatever happens to the others.

ray: trains the default model on beeradvocate through Ray Data and Ray Train, and tests it on fold 0.
tests: runs the CUDA tests under NCCL.
hybrid, two-step, vae, signals: each trains in process on generated reviews, with its default settings.
A network's epoch is compared with a plain PyTorch loop's, which is extrapolated from its first steps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from benchmarks import isolate_ray
from benchmarks.common import compute_ndcg, iterate_folds, load_dataset, time_call
from benchmarks.plain_loop import PlainLoop
from benchmarks.runner import Measurements, Part, PartSkippedError, run_parts
from benchmarks.synthetic import generate_long_tailed_reviews
from engine import Recommender, read_reviews, train
from engine.core.communicator import Communicator
from engine.data.prepare import prepare_in_process
from engine.evaluation.metrics import compute_rmse
from engine.training.base import TrainContext
from engine.training.differentiable import Differentiable
from engine.training.progress import EpochReport, ignore
from engine.workflows.assemble import assemble_bundle
from engine.workflows.config import TrainConfig
from engine.workflows.worker import compute_statistics, create_shard, train_shard

MODELS = ("hybrid", "two-step", "vae", "signals")
PARTS = ("ray", "tests", *MODELS)
_DATASET = "beeradvocate"
_MAX_FALLBACK_ROWS = 500_000
_MAX_TEST_ROWS = 100_000
_WARM_UP_STEPS = 20


def _generate_reviews(review_count: int) -> tuple[pa.Table, pa.Table]:
    """Return `review_count` generated training rows, and further rows for testing."""
    test_count = min(_MAX_TEST_ROWS, review_count // 10)
    table = generate_long_tailed_reviews(
        review_count + test_count, review_count // 10, max(200, review_count // 100)
    )
    return table[:review_count], table[review_count:]


def load_split(data_directory: Path | None, review_count: int) -> tuple[str, pd.DataFrame, pd.DataFrame]:
    """Return the data set's name, its training rows and its test rows.

    Args:
        data_directory: searched for beeradvocate first, before each subdirectory of the working directory.
        review_count: the maximum number of training rows to generate if beeradvocate is not found.
    """
    filename = f"{_DATASET}.csv.gz"
    paths = [
        *(data_directory.glob(filename) if data_directory else ()),
        *sorted(Path().glob(f"*/{filename}")),
    ]
    if paths:
        print(f"Reading {paths[0]}", flush=True)
        train_rows, test_rows = next(iterate_folds(load_dataset(paths[0].parent, _DATASET)))
        return _DATASET, train_rows.drop(columns="fold"), test_rows
    print(f"{filename} was not found (see --data), so the reviews are generated.", flush=True)
    train_rows, test_rows = (
        table.to_pandas().astype({"user": str, "item": str})
        for table in _generate_reviews(min(review_count, _MAX_FALLBACK_ROWS))
    )
    return "generated", train_rows, test_rows


def _measure_ray_training(data_directory: Path | None, review_count: int, device: str) -> Measurements:
    """Train on one Ray Train worker. The time includes starting Ray and compiling Numba's kernels."""
    if find_spec("ray") is None:
        raise PartSkippedError("Ray is not installed")
    dataset_name, train_rows, test_rows = load_split(data_directory, review_count)
    with tempfile.TemporaryDirectory() as directory:
        train_rows.to_parquet(path := Path(directory, "reviews.parquet"), index=False)
        model, seconds = time_call(train, path, workers=1, gpu=device == "cuda", progress=False)
    training = model.describe()["training"]
    if torch.device(training["device"]).type != device:
        raise RuntimeError(f"Expected training on {device}, but the worker used {training['device']}.")
    actual = test_rows.overall.to_numpy()
    error = compute_rmse(actual, model.predict(test_rows[["user", "item"]]).overall.to_numpy())
    baseline_error = compute_rmse(actual, np.full(len(actual), train_rows.overall.mean()))
    if not error < baseline_error:
        raise RuntimeError(f"RMSE is {error:.4f}, not below the global mean's {baseline_error:.4f}.")
    return {
        "data": dataset_name,
        "reviews": training["reviews"],
        "device": training["device"],
        "RMSE": error,
        "NDCG@10": compute_ndcg(model.recommend(model.users), test_rows)["ndcg"],
        "seconds": seconds,
        "worker seconds": training["workers"][0]["seconds"],
    }


def _run_process_group_tests(device: str) -> Measurements:
    """Run the tests that train every model in a process group: over NCCL on cuda, over gloo on cpu."""
    selection = ["-k", "nccl"] if device == "cuda" else ["-k", "gloo", "-m", "slow"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--disable-warnings", *selection]
    subprocess.run(
        [*command, "tests/engine/training/test_cuda.py"], cwd=Path(__file__).parents[1], check=True
    )
    return {}


def _measure_plain_epoch(model_class: type[Differentiable], context: TrainContext, step_count: int) -> float:
    """Return the seconds of a plain PyTorch loop's epoch, extrapolated from `step_count` steps."""
    loop = PlainLoop(model_class, model_class.Settings(), context)
    steps = chain.from_iterable(map(loop.iterate_steps, repeat(0)))

    def run_steps(count: int) -> tuple[int, float]:
        row_count = sum(islice(steps, count))
        torch.get_device_module(context.device).synchronize()
        return row_count, time.perf_counter()

    (_, start), (row_count, stop) = run_steps(_WARM_UP_STEPS), run_steps(step_count)
    return (stop - start) * len(context.rows) / row_count


def _measure_training(name: str, review_count: int, device: str, plain_step_count: int) -> Measurements:
    """Train a retriever, or a rating model with the cheapest retriever. An epoch excludes validation."""
    train_rows, test_rows = _generate_reviews(review_count)
    reviews = read_reviews(train_rows)
    encoding, loaded = prepare_in_process(reviews, reviews.clean())
    shard = create_shard(encoding, loaded, range(len(encoding.users)), True)
    config, epochs = TrainConfig.from_settings(name), list[EpochReport]()
    predicts_ratings = config.primary is config.model
    config = config.use_cheapest_retriever() if predicts_ratings else config
    torch.ones(1, device=device).sum().item()  # CUDA initialisation is not timed
    result, seconds = time_call(train_shard, config, shard, Communicator(), device, ignore, epochs.append)
    measurements: Measurements = {"reviews": review_count, "seconds": seconds}
    if not predicts_ratings:
        return measurements
    predicted = Recommender(assemble_bundle(config, encoding, result)).predict(test_rows).overall.to_numpy()
    durations = [float(epoch.metrics["seconds"]) for epoch in epochs if epoch.metrics["model"] == name]
    measurements |= {
        "RMSE": compute_rmse(test_rows["overall"].to_numpy(), predicted),
        "epochs": len(durations),
        "epoch seconds": median(durations),
    }
    if issubclass(model_class := config.model.component_class, Differentiable):
        context = TrainContext(loaded.rows, compute_statistics(shard, Communicator()), Communicator())
        plain_seconds = _measure_plain_epoch(model_class, replace(context, device=device), plain_step_count)
        measurements |= {"plain epoch seconds": plain_seconds, "speed-up": plain_seconds / median(durations)}
    return measurements


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run, in order")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("MULTICRIT_DATA"),
        metavar="DIRECTORY",
        help=f"holds {_DATASET}.csv.gz; defaults to MULTICRIT_DATA, then to any subdirectory here",
    )
    parser.add_argument("--reviews", type=int, default=2_000_000, help="how many reviews to generate")
    parser.add_argument("--plain-steps", type=int, default=1000)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--timeout", type=float, default=470, help="seconds for all parts together")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. `--device cpu --reviews 50000` runs the same parts without one.")
    isolate_ray()
    parts: dict[str, Part] = {
        "ray": partial(_measure_ray_training, options.data, options.reviews, options.device),
        "tests": partial(_run_process_group_tests, options.device),
    }
    for name in MODELS:
        parts[name] = partial(_measure_training, name, options.reviews, options.device, options.plain_steps)
    status = run_parts({name: parts[name] for name in options.only}, options.timeout)
    device_name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{device_name}, {pa.cpu_count()} cores, torch {torch.__version__}")
    sys.exit(status)


if __name__ == "__main__":
    main()
