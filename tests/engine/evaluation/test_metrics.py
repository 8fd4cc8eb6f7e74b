import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

from engine.evaluation import metrics
from engine.evaluation.comparison import run_paired_test

for_random_seeds = hypothesis.given(st.integers(0, 10**6))


@for_random_seeds
def test_rating_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    level, predicted, probabilities = (
        rng.integers(5, size=60),
        4 * rng.random(60),
        rng.dirichlet(np.ones(5), 60),
    )
    assert metrics.compute_mae(level, predicted) == pytest.approx(sk.mean_absolute_error(level, predicted))
    assert metrics.compute_rmse(level, predicted) == pytest.approx(
        sk.root_mean_squared_error(level, predicted)
    )
    assert metrics.compute_log_loss(level, probabilities) == pytest.approx(
        sk.log_loss(level, probabilities, labels=range(5))
    )
    for beta in (1, 2):
        assert metrics.compute_f_score(level >= 3, predicted >= 2, beta) == pytest.approx(
            sk.fbeta_score(level >= 3, predicted >= 2, beta=beta)
        )


@for_random_seeds
def test_ranking_metrics_match_scikit_learn(seed):
    relevant = np.random.default_rng(seed).random((1, 30)) < 0.4
    relevant[0, seed % 30] = True
    order, count = -np.arange(30.0)[None], relevant.sum(1)
    values = metrics.compute_ranking_metrics(relevant[:, :10], count)
    assert values["ndcg"] == pytest.approx(sk.ndcg_score(relevant, order, k=10))
    assert values["recall"] == pytest.approx(sk.recall_score(relevant[0], order[0] > -10))
    assert values["precision"] == pytest.approx(sk.precision_score(relevant[0], order[0] > -10))
    assert metrics.compute_ranking_metrics(relevant, count)["map"] == pytest.approx(
        sk.average_precision_score(relevant[0], order[0])
    )


def test_worked_examples():
    values = metrics.compute_ranking_metrics(
        np.array([[0, 1, 1], [0, 0, 0], [0, 0, 0]], bool), np.array([5, 1, 0])
    )
    np.testing.assert_allclose(values["mrr"], [1 / 2, 0, np.nan])
    np.testing.assert_allclose(values["map"], [(1 / 2 + 2 / 3) / 3, 0, np.nan])
    # User 0 has three pairs, of which one is swapped. User 1 has one tied pair, which does not count, and
    # of the other two, one is predicted equal.
    user, actual = np.array([0, 1, 0, 1, 0, 1]), np.array([1, 4, 2, 4, 3, 5])
    assert metrics.compute_fcp(user, actual, np.array([1, 3, 3, 2, 2, 3])) == 3 / 5
    # Four predictions at 0.75, of which two are correct, and a correct one at 0.95.
    probabilities = np.array([[0.75, 0.25]] * 4 + [[0.05, 0.95]])
    bins = metrics.compute_calibration_bins(np.array([0, 0, 1, 1, 1]), probabilities)
    assert metrics.compute_calibration_error(bins) == pytest.approx((4 * 0.25 + 0.05) / 5)
    assert metrics.compute_mae(np.array([1, np.nan]), np.array([3, 3])) == 2


def test_the_paired_test_counts_users_not_reviews():
    differences = np.random.default_rng(0).normal(0.2, 1, 40)
    expected = stats.ttest_1samp(differences, 0).pvalue
    assert run_paired_test(np.arange(40), differences) == pytest.approx(expected)
    assert run_paired_test(np.arange(40).repeat(5), differences.repeat(5)) == pytest.approx(expected)


def test_exposure_metrics_match_a_worked_example():
    recommended, popularity = np.array([[0, 1], [0, 2], [0, -1], [1, -1]]), np.array([10, 4, 2, 1, 0])
    values = metrics.compute_exposure_metrics(recommended, np.array([1, 2, 7]), popularity)
    assert values == pytest.approx({"coverage": 0.6, "popularity_bias": (40 / 6) / 2, "top_item_share": 0.75})
