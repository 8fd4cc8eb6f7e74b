"""The cost of an update to a large bundle of synthetic reviews, on disk and on moto's S3 server.

An update reads no model, so the smallest one is the worst case for relative growth on disk.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa

from benchmarks.common import print_results, time_call
from benchmarks.processes import profile_command
from benchmarks.synthetic import generate_long_tailed_reviews
from deployments.serve.launch import find_free_port
from engine import Recommender, train
from engine.data.readers.output import write_tables

_REVIEWS_PER_UPDATE, _UPDATE_COUNT = 1000, 5


@contextmanager
def _serve_mock_bucket() -> Iterator[str]:
    port = find_free_port()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_EC2_METADATA_DISABLED="true",
    )
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            fsspec.filesystem("s3").mkdir("bucket")
            yield "s3://bucket"
        finally:
            server.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _measure_size(location: str) -> int:
    fs, root = fsspec.url_to_fs(location)
    fs.invalidate_cache()
    return int(fs.du(root))


def _measure_updates(model: Recommender, location: str, files: list[Path]) -> dict[str, Any]:
    model.save(location)
    initial_size, load_seconds = _measure_size(location), time_call(Recommender.load, location)[1]
    seconds = [profile_command("update", location, "--reviews", file).seconds for file in files]
    added = (_measure_size(location) - initial_size) / len(files)
    return {
        "bundle, MB": initial_size / 1e6,
        "update, s": float(np.median(seconds)),
        "slowest, s": max(seconds),
        "added, kB": added / 1e3,
        "added, %": 100 * added / initial_size,
        "load before, s": load_seconds,
        "load after, s": time_call(Recommender.load, location)[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reviews", type=int, default=20_000_000)
    parser.add_argument("--model", default="bias")
    parser.add_argument("--retriever", default="popular")
    options, new_count = parser.parse_args(), _REVIEWS_PER_UPDATE * _UPDATE_COUNT
    table = generate_long_tailed_reviews(
        options.reviews + new_count, options.reviews // 10, options.reviews // 100
    )
    model = train(table[:-new_count], options.model, retriever=options.retriever, progress=False)
    with tempfile.TemporaryDirectory() as directory, _serve_mock_bucket() as bucket:
        files = [Path(directory, f"{n}.csv") for n in range(_UPDATE_COUNT)]
        for file, batch in zip(files, table[-new_count:].to_batches(_REVIEWS_PER_UPDATE), strict=True):
            write_tables([pa.table(batch)], file)
        roots = {"disk": directory, "S3": bucket}
        rows = [
            {"storage": name, **_measure_updates(model, f"{root}/bundle", files)}
            for name, root in roots.items()
        ]
    print_results(
        f"Adding {_REVIEWS_PER_UPDATE:,} reviews to {options.reviews:,}, including process start-up", rows, 3
    )


if __name__ == "__main__":
    main()
