"""Metrics of predicted ratings, rating distributions and rankings. An undefined metric is NaN."""

import numpy as np

from engine.core.arrays import Array

_CALIBRATION_BINS = 10


def compute_mean(values: Array) -> float:
    """Return the mean of the finite `values`."""
    values = values[np.isfinite(values)]
    return float(values.mean()) if len(values) else np.nan


def compute_mae(actual: Array, predicted: Array) -> float:
    """Return the mean absolute error between (N,) `actual` and `predicted`."""
    return compute_mean(np.abs(actual - predicted))


def compute_rmse(actual: Array, predicted: Array) -> float:
    """Return the root mean squared error between (N,) `actual` and `predicted`."""
    return compute_mean((actual - predicted) ** 2) ** 0.5


def compute_f_score(actual: Array, predicted: Array, beta: float) -> float:
    """Return the F-`beta` score of the (N,) boolean labels `predicted` against `actual`."""
    denominator = beta**2 * actual.sum() + predicted.sum()
    return float((1 + beta**2) * (actual & predicted).sum() / denominator) if denominator else np.nan


def compute_fcp(users: Array, actual: Array, predicted: Array) -> float:
    """Return the fraction of concordant pairs of (N,) `actual` and `predicted`, within (N,) `users`.

    Pairs with equal actual ratings are ignored, and a tie in the predictions is discordant.
    """
    order = np.argsort(users, kind="stable")
    users, actual, predicted = users[order], actual[order], predicted[order]
    first, lag, concordant_count, pair_count = np.arange(len(users)), 0, 0, 0
    while len(first):
        lag += 1
        first = first[first + lag < len(users)]
        first = first[users[first] == users[first + lag]]
        difference = actual[first + lag] - actual[first]
        concordant_count += int((difference * (predicted[first + lag] - predicted[first]) > 0).sum())
        pair_count += int((difference != 0).sum())
    return concordant_count / pair_count if pair_count else np.nan


def compute_log_loss(levels: Array, probabilities: Array) -> float:
    """Return the mean negative log-likelihood of the (N,) true `levels` under (N, L) `probabilities`."""
    return compute_mean(-np.log(probabilities[np.arange(len(levels)), levels].clip(min=1e-15)))


def compute_calibration_bins(levels: Array, probabilities: Array) -> Array:
    """Return (3, bins): the count, total confidence and hits of (N, L) `probabilities` on (N,) `levels`."""
    confidence, hits = probabilities.max(1), probabilities.argmax(1) == levels
    bins = (confidence * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    return np.stack([np.bincount(bins, weights, _CALIBRATION_BINS) for weights in (None, confidence, hits)])


def compute_calibration_error(bins: Array) -> float:
    """Return the expected calibration error of `bins` from `compute_calibration_bins`."""
    counts, confidence, hits = bins
    return float(np.abs(confidence - hits).sum() / counts.sum())


def compute_ranking_metrics(hits: Array, relevant_counts: Array) -> dict[str, Array]:
    """Return (U,) metrics by name, from (U, k) boolean `hits` by rank and (U,) `relevant_counts`."""
    k = hits.shape[1]
    ranks, max_hits = np.arange(1, k + 1), relevant_counts.clip(1, k)
    discounts = 1 / np.log2(ranks + 1)
    metrics = {
        "ndcg": hits @ discounts / discounts.cumsum()[max_hits - 1],
        "recall": hits.sum(1) / relevant_counts.clip(min=1),
        "precision": hits.sum(1) / k,
        "map": (hits * hits.cumsum(1) / ranks).sum(1) / max_hits,
        "mrr": (hits / ranks).max(1),
    }
    return {name: np.where(relevant_counts > 0, values, np.nan) for name, values in metrics.items()}


def compute_exposure_metrics(recommended: Array, test_items: Array, popularity: Array) -> dict[str, float]:
    """Return `coverage`, `popularity_bias` and `top_item_share`.

    Args:
        recommended: (U, k) item indices, padded with -1.
        test_items: (N,) the items of those users' test interactions. An index of I or more has popularity 0.
        popularity: (I,) each item's number of training interactions.
    """
    counts = np.bincount(recommended[recommended >= 0], minlength=len(popularity))
    recommended_popularity = counts @ popularity / max(int(counts.sum()), 1)
    test_popularity = popularity[test_items[test_items < len(popularity)]].sum() / len(test_items)
    return {
        "coverage": float(np.count_nonzero(counts) / len(popularity)),
        "popularity_bias": float(recommended_popularity / test_popularity) if test_popularity else np.nan,
        "top_item_share": float(counts.max() / len(recommended)),
    }
