"""`multicrit serve` against Cornac, under heavy queries, on 200,000 items, and in a soak test. Needs wrk."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import load_dataset, parse_arguments, print_results
from benchmarks.load_generator import run_load_test
from benchmarks.processes import COMMAND, measure_process_tree_gb
from benchmarks.synthetic import generate_long_tailed_reviews
from deployments.serve.client import request_json
from deployments.serve.launch import find_free_port
from deployments.serve.schemas import MAX_ITEMS, MAX_K, MAX_PAIRS, MAX_RATINGS
from engine import Recommender, read_reviews, train, update

_ROUTE = "/v1/recommend"
_PRECOMPUTED_K, _COMPUTED_K = 10, 9  # only top-10 results are precomputed


@contextmanager
def _run_server(command: Sequence[object], probe: str, **env: str) -> Iterator[tuple[int, int]]:
    """Yield a server's port and process id once `probe` responds. PORT in `command` becomes a free port."""
    port = find_free_port()
    arguments = [str(argument).replace("PORT", str(port)) for argument in command]
    with subprocess.Popen(
        arguments, env=os.environ | env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    request_json(f"http://127.0.0.1:{port}{probe}")
                    break
                time.sleep(1)
            yield port, process.pid
        finally:
            process.send_signal(signal.SIGTERM)


def serve_bundle(bundle: Path, *settings: str) -> AbstractContextManager[tuple[int, int]]:
    """Return a context that serves `bundle` with KEY=VALUE `settings`, and gives the port and process id."""
    options = [f"--set={setting}" for setting in settings]
    return _run_server([*COMMAND, "serve", bundle, "--port", "PORT", *options], "/readyz")


def _train_bundle(reviews: pd.DataFrame, bundle: Path) -> Recommender:
    """Train with a synthetic item table, for filters."""
    items, rng = reviews.item.unique(), np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "item": items,
            "style": rng.choice(list("abcdefghij"), len(items)),
            "price": rng.integers(2, 30, len(items)),
        }
    )
    return train(read_reviews(reviews, items=table), settings={"features": False}, out=bundle, progress=False)


def _build_plain_requests(model: Recommender, k: int, parameter: str = "user") -> list[str]:
    return [f"{parameter}={user}&k={k}" for user in random.Random(0).sample(model.users, len(model.users))]


def _build_full_requests(model: Recommender, count: int = 60_000) -> list[str]:
    """Each request has a user, a criterion weight, two filters and three ratings to fold in."""
    rng, items = random.Random(0), model.items
    users = rng.sample(model.users, len(model.users))
    return [
        json.dumps(
            {
                "user": users[index % len(users)],
                "k": _COMPUTED_K,
                "weights": {rng.choice(model.bundle.schema.criteria): round(rng.uniform(1.1, 3), 4)},
                "filter": {"style": rng.sample("abcdefghij", 3), "price": {"<=": rng.randint(10, 29)}},
                "ratings": [{"item": rng.choice(items), "overall": rng.randint(1, 5)} for _ in range(3)],
            }
        )
        for index in range(count)
    ]


def _build_rank_requests(model: Recommender, length: int = 300, count: int = 3000) -> list[str]:
    rng, users, items = random.Random(0), model.users, model.items
    return [json.dumps({"user": rng.choice(users), "items": rng.sample(items, length)}) for _ in range(count)]


def _build_heavy_requests(model: Recommender) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return (route, body) by label: the costliest valid query of each kind, and one just below heavy."""
    rng, users, items = random.Random(0), model.users, model.items
    ratings = [{"item": item, "overall": rng.randint(1, 5)} for item in rng.sample(items, MAX_RATINGS)]
    pairs = [{"user": rng.choice(users), "item": rng.choice(items)} for _ in range(MAX_PAIRS)]
    all_options = {"k": MAX_K, "rank_by": "pareto", "fill": True, "explain": True, "ratings": ratings}
    all_options |= {"filter": {"price": {"<": 3}, "style": "a"}, "max_per": {"price": 40, "style": 100}}
    return {
        "Pareto fronts, filled": (_ROUTE, {"rank_by": "pareto", "fill": True}),
        "Every option at its limit": (_ROUTE, all_options),
        "Re-ranking 300 items": ("/v1/rank", {"user": users[-1], "items": rng.sample(items, 300)}),
        f"Re-ranking {MAX_ITEMS} items": ("/v1/rank", {"items": rng.sample(items, MAX_ITEMS)}),
        f"Predicting {MAX_PAIRS} pairs": ("/v1/predict", {"pairs": pairs, "probabilities": True}),
        f"{MAX_K} similar users": ("/v1/similar", {"user": users[0], "k": MAX_K}),
    }


def _measure_server(label: str, port: int, path: str, requests: list[str], seconds: int) -> dict[str, Any]:
    run_load_test(port, path, requests[-1000:], 8, 2)
    sequential, saturated = (
        run_load_test(port, path, requests[::-1], 1, 5),
        run_load_test(port, path, requests, 64, seconds),
    )
    return {"server": label, **saturated, "p50 ms, 1 connection": sequential["p50 ms"]}


def _compare_with_cornac(data_directory: Path, directory: Path, seconds: int) -> None:
    import cornac

    reviews = load_dataset(data_directory, "beeradvocate")
    model = _train_bundle(reviews, directory / "beer")
    dataset = cornac.data.Dataset.from_uir(list(reviews[["user", "item", "overall"]].itertuples(index=False)))
    saved = cornac.models.BPR(k=64, max_iter=10).fit(dataset).save(str(directory), save_trainset=True)
    gunicorn = [sys.executable, "-m", "gunicorn", "-w", 2, "-b", "127.0.0.1:PORT", "cornac.serving.app:app"]
    env = {"MODEL_PATH": str(Path(saved).parent), "MODEL_CLASS": "cornac.models.BPR", "OMP_NUM_THREADS": "1"}

    def measure_cornac(when: str) -> dict[str, Any]:
        with _run_server(gunicorn, f"/recommend?uid={model.users[0]}&k=1", **env) as (port, _):
            return _measure_server(
                f"Cornac, {when}",
                port,
                "/recommend",
                _build_plain_requests(model, _COMPUTED_K, "uid"),
                seconds,
            )

    results = [measure_cornac("before")]
    with serve_bundle(directory / "beer", "max_replicas=1") as (port, _):
        for label, path, requests in (
            ("multicrit, computed", _ROUTE, _build_plain_requests(model, _COMPUTED_K)),
            ("multicrit, full request", _ROUTE, _build_full_requests(model)),
            ("multicrit, precomputed", _ROUTE, _build_plain_requests(model, _PRECOMPUTED_K)),
            ("multicrit, re-ranking 300 items", "/v1/rank", _build_rank_requests(model)),
        ):
            results.append(_measure_server(label, port, path, requests, seconds))
    results.append(measure_cornac("after"))  # a shared machine's speed drifts
    cornac_rate = (results[0]["requests/s"] + results[-1]["requests/s"]) / 2
    with _run_server([sys.executable, "-m", "benchmarks.constant_server", "PORT"], "/") as (port, _):
        results.append(
            _measure_server(
                "Serve's upper bound", port, "/", _build_plain_requests(model, _PRECOMPUTED_K), seconds
            )
        )
    rows = [row | {"relative to Cornac": row["requests/s"] / cornac_rate} for row in results]
    print_results(
        f"hybrid on beeradvocate, top {_COMPUTED_K} (precomputed: top {_PRECOMPUTED_K}), 64 connections",
        rows,
        2,
    )


def _measure_isolation(data_directory: Path, directory: Path, seconds: int) -> None:
    """One client sends light requests, while another repeats a heavy one."""
    model = _train_bundle(
        generate_long_tailed_reviews(500_000, 50_000, 50_000).to_pandas(), directory / "busy"
    )
    light = {
        "recommend": (_ROUTE, _build_plain_requests(model, _COMPUTED_K)),
        "/readyz": ("/readyz", ["probe"]),
    }
    duration = max(seconds // 4, 1)
    with (
        serve_bundle(directory / "busy", "max_replicas=1") as (port, _),
        ThreadPoolExecutor(1) as other_client,
    ):
        run_load_test(port, *light["recommend"], 8, 2)
        baseline = {
            name: run_load_test(port, *request, 1, duration)["p50 ms"] for name, request in light.items()
        }
        rows: list[dict[str, Any]] = [
            {"heavy query": "None"} | {f"{name}, p50 ms": baseline[name] for name in light}
        ]
        for label, (path, body) in _build_heavy_requests(model).items():
            request_json(f"http://127.0.0.1:{port}{path}", body)  # raises if the query is invalid
            heavy_load = other_client.submit(
                run_load_test, port, path, [json.dumps(body)], 1, duration * len(light) + 1
            )
            results = {name: run_load_test(port, *request, 1, duration) for name, request in light.items()}
            rows.append(
                {
                    "heavy query": label,
                    **{f"{name}, p50 ms": results[name]["p50 ms"] for name in light},
                    "max slowdown": max(results[name]["p50 ms"] / baseline[name] for name in light),
                    "light failures": sum(result["failed"] for result in results.values()),
                    "heavy query, p50 ms": heavy_load.result()["p50 ms"],
                }
            )
    print_results("Light requests during a heavy query, on 50,000 items", rows, 1)


def _measure_large_catalogue(data_directory: Path, directory: Path, seconds: int) -> None:
    model = _train_bundle(
        generate_long_tailed_reviews(2_000_000, 200_000, 200_000).to_pandas(), directory / "large"
    )
    with serve_bundle(directory / "large", "max_replicas=1") as (port, _):
        row = _measure_server("multicrit, full request", port, _ROUTE, _build_full_requests(model), seconds)
    print_results("hybrid on 200,000 items", [row], 1)


def _run_soak_test(data_directory: Path, directory: Path, seconds: int) -> None:
    """Ten minutes of both kinds of request, with a new version each minute."""
    model = _train_bundle(load_dataset(data_directory, "yahoo_movies_5"), bundle := directory / "soak")
    pairs = zip(_build_plain_requests(model, _PRECOMPUTED_K) * 30, _build_full_requests(model), strict=False)
    requests, rows = [request for pair in pairs for request in pair], []
    with serve_bundle(bundle, "max_replicas=1") as (port, pid):
        for minute in range(1, 11):
            update(bundle, drop_items=model.items[minute])
            rows.append(
                {
                    "minute": minute,
                    **run_load_test(port, _ROUTE, requests, 16, 60),
                    "MB": 1e3 * measure_process_tree_gb(pid),
                }
            )
    print_results("Soak", rows, 1)


def main() -> None:
    parts = {
        "cornac": _compare_with_cornac,
        "heavy": _measure_isolation,
        "large": _measure_large_catalogue,
        "soak": _run_soak_test,
    }
    options = parse_arguments(__doc__, list(parts), seconds=20)
    with tempfile.TemporaryDirectory() as directory:
        for name in options.only:
            parts[name](options.data, Path(directory), options.seconds)


if __name__ == "__main__":
    main()
