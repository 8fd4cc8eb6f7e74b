"""The default retriever: accuracy, sanity checks, and speed against other libraries."""

from collections.abc import Callable
from functools import partial

from benchmarks.common import parse_arguments
from benchmarks.product.throughput import measure_recommendations
from benchmarks.retrieval import accuracy, sanity_checks, speed

PARTS = ("accuracy", "published", "dense", "hotels", "new-items", "als", "scale", "sasrec")

if __name__ == "__main__":
    options = parse_arguments(__doc__, PARTS, sets="", sasrec_python="", interactions=20_000_000, workers=0)
    parts: dict[str, Callable[[], None]] = {
        "accuracy": partial(accuracy.evaluate_datasets, options.data, options.sets.split()),
        "published": partial(accuracy.evaluate_published_protocol, options.data),
        "dense": accuracy.evaluate_long_sequences,
        "hotels": partial(sanity_checks.check_hotels, options.data),
        "new-items": partial(sanity_checks.evaluate_cold_start_items, options.data),
        "als": partial(measure_recommendations, options.data),
        "scale": partial(speed.measure_scaling, options.interactions, options.workers),
        "sasrec": partial(speed.compare_with_sasrec, options.data, options.sasrec_python),
    }
    for part in options.only:
        parts[part]()
