"""Training time and throughput against SASRec, and how time and memory scale."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import (
    compute_next_item_metrics,
    load_dataset,
    print_results,
    split_train_test,
    time_call,
)
from benchmarks.processes import profile_command
from benchmarks.product.throughput import time_interleaved
from benchmarks.synthetic import generate_long_tailed_reviews
from engine import Recommender, read_reviews, train

_TIMED_USER_COUNT = 20_000


def compare_with_sasrec(data_directory: Path, python: str) -> None:
    """Print speed and accuracy on next_beauty in `data_directory`. The interpreter `python` runs SASRec."""
    if not python:
        print("\nSASRec is skipped: name an interpreter that has rectools[torch] with --sasrec_python.")
        return
    train_rows, test_rows = split_train_test(load_dataset(data_directory, "next_beauty"))
    with tempfile.TemporaryDirectory() as directory:
        train_file, output_file = Path(directory, "train.csv"), Path(directory, "recommendations.csv")
        train_rows.to_csv(train_file, index=False)
        script = Path(__file__).with_name("sasrec.py")
        sasrec = json.loads(
            subprocess.check_output([python, "-I", script, train_file, output_file]).splitlines()[-1]
        )
        sasrec_recommendations = pd.read_csv(output_file, dtype={"user": str, "item": str})
    reviews = read_reviews(train_rows, items=data_directory / "next_beauty_items.csv.gz")
    model, fit_seconds = time_call(train, reviews, progress=False)
    [recommend_seconds] = time_interleaved(lambda: model.recommend(model.users), rounds=3)
    rows = [
        {"model": name, "training, s": round(training), "users/s": round(len(test_rows) / inference)}
        | compute_next_item_metrics(recommendations, test_rows)
        for name, training, inference, recommendations in (
            ("multicrit", fit_seconds, recommend_seconds, model.recommend(model.users)),
            ("SASRec", sasrec["fit"], sasrec["recommend"], sasrec_recommendations),
        )
    ]
    print_results("next_beauty", rows)


def measure_scaling(max_event_count: int, workers: int) -> None:
    """Profile `multicrit train` on up to `max_event_count` synthetic events, 10 per user and 100 per item.

    With 0 `workers` it trains in one process, and otherwise on Ray Train.
    """
    options = ("--workers", workers) if workers else ()
    rows: list[dict[str, Any]] = []
    for count in (max_event_count // 10, max_event_count):
        with tempfile.TemporaryDirectory() as directory:
            events, bundle = Path(directory, "events"), Path(directory, "bundle")
            table = generate_long_tailed_reviews(count, count // 10, count // 100).select(["user", "item"])
            table = table.append_column(
                "timestamp", pa.array(1.6e9 + np.random.default_rng(0).permutation(count))
            )
            pq.write_to_dataset(table, events, max_rows_per_file=1_000_000, row_group_size=1 << 16)
            del table
            usage = profile_command("train", events, "--out", bundle, *options, sample_memory=True)
            model = Recommender.load(bundle)
            users = list(model.users[-_TIMED_USER_COUNT:])
            model.recommend(users[:10])
            rate = round(len(users) / time_call(model.recommend, users)[1])
            rows.append(
                {"events": count, "items": count // 100, **usage.summarize(0, usage.seconds), "users/s": rate}
            )
    print_results("Scaling", rows, 1)
