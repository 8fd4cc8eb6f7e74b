"""The demo command: synthetic reviews, through Ray Data, Ray Train and Ray Serve, to recommendations."""

import json
import shlex
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def run_demo(
    out: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Keep the reviews and the bundle here.")
    ] = None,
) -> None:
    """Generate hotel reviews, train on them through Ray, serve the model and query it."""
    from deployments.serve.launch import find_free_port, serve_bundle, start_serve_session
    from engine import read_reviews, train
    from engine.core.errors import InputError
    from engine.data.readers.output import write_tables
    from engine.data.synthetic import generate_hotel_reviews

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = out or Path(temporary_directory)
        files = directory / "reviews.csv", directory / "hotels.csv"
        if existing_files := [str(file) for file in files if file.exists()]:
            raise InputError(
                f"{existing_files[0]} exists, and the demo would overwrite it. Give --out a new directory."
            )
        tables = generate_hotel_reviews()
        for table, file in zip(tables, files, strict=True):
            write_tables([table], file)
        user = Counter(tables[0]["user"].to_pylist()).most_common(1)[0][0]
        with start_serve_session():
            train(read_reviews(files[0], items=files[1]), workers=1, out=directory / "bundle")
            with serve_bundle(
                directory / "bundle", "127.0.0.1", find_free_port(), {"stored_megabytes": 0}
            ) as url:
                _print_recommendations(url, f"For {user}, who reviews often", {"user": user, "k": 5})
                query = {
                    "k": 5,
                    "filter": {"city": "Rome", "price": {"<=": 150}},
                    "weights": {"cleanliness": 2},
                }
                _print_recommendations(
                    url, "For someone new: Rome, at most 150 a night, cleanliness counts double", query
                )
    command = sys.argv[0] if Path(sys.argv[0]).name == "multicrit" else "python -m deployments.cli"
    demo_command = "" if out else f"{command} demo --out demo\n  "
    print(
        f"To explore it in a browser, run this and open http://127.0.0.1:8000/\n"
        f"  {demo_command}{command} serve {shlex.quote(str((out or Path('demo')) / 'bundle'))}"
    )


def _print_recommendations(url: str, title: str, query: dict[str, Any]) -> None:
    from deployments.cli.display import print_rows
    from deployments.serve.client import request_json

    items = request_json(f"{url}/v1/recommend", query)["items"]
    rows = [
        {
            **item["attributes"],
            "price": round(item["attributes"]["price"]),
            "overall": item["overall"],
            **item["criteria"],
        }
        for item in items
    ]
    print(f"\n{title}\nPOST {url}/v1/recommend {json.dumps(query)}", flush=True)
    print_rows(rows, digits=1)
