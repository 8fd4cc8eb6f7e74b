"""`multicrit serve` against the same deployments unbatched, on Serve's default settings. Needs wrk."""

import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.common import parse_arguments, print_results
from benchmarks.load_generator import run_load_test
from deployments.serve.launch import TUNED_SERVE_ENV, find_free_port, serve_bundle
from engine import read_reviews, train


def _measure_server(bundle: str, requests: list[str], tuned: bool, seconds: int) -> dict[str, float]:
    port, options = find_free_port(), {"stored_megabytes": 0, "max_replicas": 1, "batch": 64 if tuned else 1}
    with serve_bundle(bundle, "127.0.0.1", port, options, TUNED_SERVE_ENV if tuned else {}):
        run_load_test(port, "/v1/recommend", requests, 8, 2)
        saturated, sequential = (
            run_load_test(port, "/v1/recommend", requests, count, seconds) for count in (64, 1)
        )
    return {**saturated, "p50 ms, 1 connection": sequential["p50 ms"]}


def main() -> None:
    options = parse_arguments(__doc__, seconds=10)
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as bundle:
        reviews = read_reviews(
            options.data / "tripadvisor.csv.gz", items=options.data / "tripadvisor_hotels.csv"
        )
        users = train(reviews, "two-step", out=bundle, progress=False).users
        requests = [f"user={user}&k=10" for user in random.Random(0).sample(users, len(users))]
        for name, tuned in (("default settings, unbatched", False), ("multicrit serve", True)):
            # Serve reads its settings on import, so each configuration needs a new process.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                rows.append(
                    {
                        "configuration": name,
                        **executor.submit(_measure_server, bundle, requests, tuned, options.seconds).result(),
                    }
                )
    print_results("two-step on tripadvisor, top 10, 64 connections", rows, 1)
    print(f"{rows[1]['requests/s'] / rows[0]['requests/s']:.1f} times the requests/s")


if __name__ == "__main__":
    main()
