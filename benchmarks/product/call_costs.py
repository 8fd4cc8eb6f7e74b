"""Every command and call, on synthetic hotel reviews of two sizes. Networks train for at most two epochs."""

import logging
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

import engine
from benchmarks.common import print_results, time_call
from benchmarks.processes import measure_process_tree_gb, profile_command
from benchmarks.serving import serve_bundle
from engine.data.readers.output import write_tables
from engine.data.synthetic import generate_hotel_reviews
from engine.models.registry import MODELS
from engine.retrieval.registry import RETRIEVERS
from engine.training.differentiable import Differentiable
from engine.workflows.config import TrainConfig
from tuning import tune

GROUPS = ("commands", "calls", "ray-commands", "ray-calls")
_SIZES = {"small": (2000, 120), "large": (120_000, 6000)}  # users and hotels
Cost = tuple[float, float]  # seconds and GB


def measure_groups(groups: list[str], models: str) -> None:
    """Print the cost of each call in `groups`, for the comma-separated `models` or for "all"."""
    for size, counts in _SIZES.items():
        with tempfile.TemporaryDirectory() as path:
            directory, tables = Path(path), generate_hotel_reviews(*counts, seed=7)
            for table, file in zip(tables, ("reviews.csv", "hotels.csv"), strict=True):
                write_tables([table], directory / file)
            write_tables([tables[0][:1000]], directory / "update.csv")
            for group in groups:
                rows = []
                for model in [*MODELS, *RETRIEVERS] if models == "all" else models.split(","):
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                        costs = executor.submit(
                            _measure_commands if "commands" in group else _measure_calls,
                            directory,
                            model,
                            "ray" in group,
                        ).result()
                    rows.append(
                        {"model": model} | {call: f"{s:.3g} / {gb:.1f}" for call, (s, gb) in costs.items()}
                    )
                print_results(f"{group}, {size}: {len(tables[0]):,} reviews. Seconds / peak GB", rows)


def _get_settings(model: str) -> dict[str, int]:
    return (
        {"epochs": 2}
        if issubclass(TrainConfig.from_settings(model).primary.component_class, Differentiable)
        else {}
    )


def _measure_commands(directory: Path, model: str, on_ray: bool) -> dict[str, Cost]:
    bundle = Path(tempfile.mkdtemp(dir=directory), "bundle")
    reviews = directory / "reviews.csv"
    out = directory / "out.parquet"
    settings = [f"--set={name}={value}" for name, value in _get_settings(model).items()]
    options = reviews, "--items", directory / "hotels.csv", "--model", model, *settings
    commands: dict[str, tuple[object, ...]] = {
        "inspect": ("inspect", reviews),
        "train": ("train", *options, "--out", bundle),
        "predict": ("predict", bundle, reviews, "--out", out),
        "--user": ("recommend", bundle, "--user", "u00007"),
        "--all": ("recommend", bundle, "--all", "--out", out),
        "similar": ("similar", bundle, "--item", "h0003"),
        "update": ("update", bundle, "--reviews", directory / "update.csv"),
        "rollback": ("rollback", bundle),
    }
    if on_ray:
        commands = {
            "train --workers 2": ("train", *options, "--out", bundle, "--workers", 2),
            "evaluate": ("evaluate", *options, "--folds", 2),
            "tune": ("tune", *options, "--folds", 2, "--trials", 3, "--out", bundle.parent / "sweep"),
        }
    costs = {}
    for name, command in commands.items():
        usage = profile_command(*command, sample_memory=on_ray)
        costs[name] = usage.seconds, usage.summarize(0, usage.seconds)["peak GB"] if on_ray else usage.peak_gb
    if on_ray:
        start = time.perf_counter()
        with serve_bundle(bundle) as (_, pid):
            costs["serve, until ready"] = time.perf_counter() - start, measure_process_tree_gb(pid)
    return costs


def _measure_calls(directory: Path, model: str, on_ray: bool) -> dict[str, Cost]:
    """Imports and JIT compilation are not timed. Memory is that of this process only."""
    logging.getLogger("multicrit").setLevel(logging.ERROR)
    bundle = Path(tempfile.mkdtemp(dir=directory), "bundle")
    costs = dict[str, Cost]()
    settings = _get_settings(model)
    table = pd.read_csv(directory / "reviews.csv")
    engine.train(table[:500], model, {"epochs": 1}, progress=False).recommend(table.user[:5])

    def measure_call(name: str, call: Callable[[], Any], repeats: int = 1) -> Any:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS
        results, seconds = time_call(lambda: [call() for _ in range(repeats)])
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        costs[name] = seconds / repeats, int(peak) * 1024 / 1e9
        return results[0]

    reviews = engine.read_reviews(directory / "reviews.csv", items=directory / "hotels.csv")
    if on_ray:
        measure_call("evaluate", lambda: engine.evaluate(reviews, [model], {model: settings}, folds=2))
        measure_call("tune", lambda: tune(reviews, bundle, model, settings, trials=3, folds=2))
        return costs
    measure_call("inspect", lambda: engine.inspect(reviews))
    trained = measure_call("train", lambda: engine.train(reviews, model, settings, progress=False))
    measure_call("save", lambda: trained.save(bundle))
    loaded = measure_call("load", lambda: engine.Recommender.load(bundle))
    measure_call("predict", lambda: loaded.predict(table))
    measure_call("all users", lambda: loaded.recommend(loaded.users))
    measure_call("one user", lambda: loaded.recommend("u00007"), 50)
    measure_call("similar", lambda: loaded.similar("h0003"), 10)
    measure_call("update", lambda: engine.update(bundle, reviews=directory / "update.csv"))
    measure_call("rollback", lambda: engine.rollback(bundle))
    return costs
