"""How time and memory scale with the number of synthetic reviews, and the speed-up from a second worker."""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import isolate_ray
from benchmarks.common import measure_rmse, print_results
from benchmarks.processes import profile_command
from benchmarks.synthetic import generate_long_tailed_reviews
from engine import Recommender, read_reviews, train
from engine.workflows.cluster import open_ray_session

# No early stopping, so that every size has the same number of epochs.
_SETTINGS: dict[str, dict[str, Any]] = {"hybrid": {}, "two-step": {"validation": 0, "epochs": 2}}
_REPETITIONS = 3


def _generate_reviews(review_count: int) -> pa.Table:
    return generate_long_tailed_reviews(review_count, review_count // 10, review_count // 100)


def _measure_scaling(max_review_count: int, models: list[str]) -> None:
    rows: list[dict[str, Any]] = []
    for count in (max_review_count // 10, max_review_count):
        with tempfile.TemporaryDirectory() as directory:
            reviews = Path(directory, "reviews")
            pq.write_to_dataset(
                _generate_reviews(count), reviews, max_rows_per_file=10**6, row_group_size=1 << 16
            )
            for model in models:
                stages = _profile_stages(reviews, Path(directory, model), model)
                rows += [{"model": model, "stage": name, "reviews": count, **stages[name]} for name in stages]
                print_results(f"{model}, {count:,} reviews", rows[-len(stages) :], 2)
    ratios = [
        {"model": small["model"], "stage": small["stage"]}
        | {key: large[key] / small[key] for key in ("seconds", "peak GB")}
        for small, large in zip(rows, rows[len(rows) // 2 :], strict=False)
    ]
    print_results("Ten times the reviews, users and items: growth", ratios, 1)


def _profile_stages(reviews: Path, bundle: Path, model: str) -> dict[str, dict[str, float]]:
    settings = [f"--set={name}={value}" for name, value in _SETTINGS[model].items()]
    options = "--model", model, "--workers", 2, *settings
    training = profile_command("train", reviews, "--out", bundle, *options, sample_memory=True)
    out = bundle.with_name("recommendations.parquet")
    inference = profile_command(
        "recommend", bundle, "--all", "--workers", 2, "--out", out, sample_memory=True
    )
    worker = Recommender.load(bundle).describe()["training"]["workers"][0]
    size = sum(file.stat().st_size for file in bundle.rglob("*.*"))
    print(f"\nA worker ran {worker['seconds']} s and all-reduced {worker['bytes_summed']:,} B.")
    print(f"The bundle has {size:,} B.")
    ingest_seconds = training.find_time("with Ray Train")
    return {
        "ingest": training.summarize(0, ingest_seconds),
        "training": training.summarize(ingest_seconds, training.seconds),
        "recommend --all": inference.summarize(0, inference.seconds),
    }


def _measure_speedup(max_review_count: int, models: list[str]) -> None:
    """Print the median seconds from when the workers have their rows until they have the trained weights."""
    table, rows = _generate_reviews(max_review_count // 10), []
    train_rows, test_rows = table[: -len(table) // 20], table[-len(table) // 20 :]
    with open_ray_session():
        for name in models:
            row: dict[str, Any] = {"model": name}
            seconds: dict[int, list[float]] = {1: [], 2: []}
            for count in (1, 2) * _REPETITIONS:
                model = train(read_reviews(train_rows), name, _SETTINGS[name], workers=count, progress=False)
                row[f"RMSE, {count}"] = measure_rmse(model, test_rows)
                seconds[count].append(max(w["seconds"] for w in model.describe()["training"]["workers"]))
                row[f"seconds, {count}"] = median(seconds[count])
            rows.append(row | {"speed-up": row["seconds, 1"] / row["seconds, 2"]})
    print_results(f"One and two single-core workers, {len(train_rows):,} reviews", rows)


def main() -> None:
    parts = {"growth": _measure_scaling, "workers": _measure_speedup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=_SETTINGS, default=list(_SETTINGS))
    parser.add_argument("--reviews", type=int, default=20_000_000)
    options = parser.parse_args()
    isolate_ray()
    for name in options.only:
        parts[name](options.reviews, options.models)


if __name__ == "__main__":
    main()
