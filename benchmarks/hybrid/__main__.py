"""The default model against other libraries: rating prediction, ranking, queries and training time."""

from benchmarks.common import parse_arguments
from benchmarks.hybrid import queries, ranking, ratings, robustness, speed

PARTS = {
    "ratings": ratings.evaluate_models,
    "rating-peers": ratings.evaluate_peers,
    "given-criteria": ratings.evaluate_aggregation,
    "future": robustness.evaluate_temporal_split,
    "new-items": robustness.evaluate_cold_start_items,
    "orders": robustness.evaluate_permutations,
    "small": robustness.evaluate_small_samples,
    "lists": ranking.evaluate_models,
    "list-peers": ranking.evaluate_peers,
    "usual-reviewer": ranking.evaluate_short_histories,
    "questions": queries.evaluate_queries,
    "speed": speed.compare_with_myfm,
}

if __name__ == "__main__":
    options = parse_arguments(__doc__, list(PARTS))
    for part in options.only:
        PARTS[part](options.data)
