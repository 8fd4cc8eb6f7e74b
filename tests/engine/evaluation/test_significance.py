"""An evaluation reports only significant differences, and excludes start-up from training times."""

import re
import subprocess
import sys

import numpy as np
import pytest

from engine.evaluation.comparison import Comparison, compute_p_value, run_paired_test
from engine.evaluation.conclusion import summarize_evaluation
from engine.evaluation.report import render_report
from engine.evaluation.scoring import Scores

USER_COUNT = 100
NOISE = np.resize([1.0, -1.0], USER_COUNT)
ABOUT = {
    **dict.fromkeys(("criteria", "kinds", "test_dates"), ()),
    **dict.fromkeys(("reviews", "test_rows"), USER_COUNT),
    **{"folds": ["0"], "events": 0, "source": "", "split": "", "k": 0, "liked": 3, "loved": 4},
}


def build_scores(squared_errors, first_user=0):
    users = first_user + np.arange(len(squared_errors))
    return Scores({"rmse": float(np.sqrt(squared_errors.mean()))}, terms={"rmse": (users, squared_errors)})


def compare_models(**squared_errors):
    scores = {model: [build_scores(errors)] for model, errors in squared_errors.items()}
    return Comparison.from_scores(ABOUT, scores, next(iter(scores)))


def find_highlighted_values(comparison):
    return re.findall(r'class="best">([\d.]+)', render_report(comparison))


def test_an_insignificant_difference_is_not_highlighted():
    comparison = compare_models(a=np.ones(USER_COUNT), b=1.02 + 0.5 * NOISE)
    assert (
        "do not differ significantly" in summarize_evaluation(comparison)[0]
        and "p=0.69" in summarize_evaluation(comparison)[0]
    )
    assert find_highlighted_values(comparison) == []


def test_the_best_model_must_beat_every_other_and_not_only_the_second():
    errors = np.ones(USER_COUNT)
    comparison = compare_models(a=errors, b=1.02 + 0.001 * NOISE, c=1.04 + NOISE, d=4 + NOISE)
    assert comparison.rankings["rmse"]["p"] < 0.001
    assert summarize_evaluation(comparison)[0].startswith(
        "Rating prediction: a and c do not differ significantly"
    )
    assert find_highlighted_values(comparison) == ["1.0000", "1.0198"]


def test_two_equal_differences_are_not_significant():
    assert run_paired_test(np.arange(2), np.full(2, 0.1)) == 0.5
    assert run_paired_test(np.arange(40), np.full(40, 0.1)) < 0.001


def test_folds_of_unequal_size_have_equal_weight_in_the_test_as_in_the_mean():
    first = [build_scores(np.ones(1000)), build_scores(np.full(2, 2.0), 1000)]
    second = [build_scores(np.full(1000, 2.0)), build_scores(np.ones(2), 1000)]
    assert compute_p_value("rmse", first, second) == pytest.approx(1)


def test_a_timed_fit_imports_nothing_in_a_new_process():
    program = """
import sys
from engine import evaluate
from engine.data.synthetic import generate_hotel_reviews
from engine.workflows import fold_training

def fit_and_print_imports(*arguments, fit=fold_training.fit_fold):
    modules = set(sys.modules)
    model = fit(*arguments)
    print(sorted(sys.modules.keys() - modules))
    return model

fold_training.fit_fold = fit_and_print_imports
evaluate(generate_hotel_reviews(300, 30)[0], "matchbox", split="time", k=0, workers=1)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
