"""The names of the metrics, their directions, and their definitions as reports show them."""

_RANKING_QUALITY = ("ndcg", "ndcg_loved", "ndcg_returning", "recall", "precision", "map", "mrr", "coverage")
DESCRIPTIVE_METRICS = ("popularity_bias", "top_item_share")  # neither direction is better
RANKING_METRICS = (*_RANKING_QUALITY, *DESCRIPTIVE_METRICS)
HIGHER_IS_BETTER = {*_RANKING_QUALITY, "fcp", "f1", "f2"}

_DEFINITIONS = {
    "rmse": "Root mean squared error of the predicted mean rating, in points of the rating scale.",
    "mae": "Mean absolute error of the predicted mean rating.",
    "mae_stars": "Mean absolute error of the predicted median rating, which is a level of the scale.",
    "fcp": "Fraction of concordant pairs: of each user's pairs of unequal ratings, those ordered correctly.",
    "f1": "F1 score of the predicted median as a classifier of liked items.",
    "f2": "F2 score of the same classifier, which weights recall twice as much as precision.",
    "log_loss": "Mean negative log-probability of the true rating.",
    "ece": "Expected calibration error: the gap between the top rating's probability and its accuracy.",
    "ndcg": "Normalised discounted cumulative gain of the top k: 1 if the relevant items rank first.",
    "ndcg_loved": "ndcg with only loved items as relevant.",
    "ndcg_returning": "ndcg over the users who have a training history.",
    "recall": "Fraction of a user's relevant items that are in the top k.",
    "precision": "Fraction of the top k that is relevant.",
    "map": "Mean average precision of the top k.",
    "mrr": "Mean reciprocal rank of the first relevant item.",
    "coverage": "Fraction of the catalogue that is recommended to at least one user.",
    "popularity_bias": "Mean popularity of the recommended items, relative to the relevant test items. "
    "Above 1, the model favours popular items more than users do.",
    "top_item_share": "Fraction of users whose top k contains the most recommended item.",
    "fit_seconds": "Wall-clock training time of one fold, excluding start-up. Fits may run concurrently.",
}


def get_direction(metric: str) -> str:
    """Return "higher" or "lower", whichever is better for `metric`."""
    return "higher" if metric in HIGHER_IS_BETTER else "lower"


def define_metric(metric: str) -> str | None:
    """Return the definition of `metric`, or None for an error on a user segment or of a criterion."""
    if metric not in _DEFINITIONS or metric in DESCRIPTIVE_METRICS:
        return _DEFINITIONS.get(metric)
    return f"{_DEFINITIONS[metric]} {get_direction(metric).capitalize()} is better."
