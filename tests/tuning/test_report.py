"""The conclusion and the report of a sweep, for fixed trials."""

import pytest
import yaml
from playwright.sync_api import expect

from engine.workflows.config import TrainConfig
from tests.deployments.browser import assert_fits_phone_viewport, render_html
from tests.planted import MODEL_CLASSES
from tuning.report import render_report
from tuning.results import Sweep
from tuning.search_space import SearchSpace
from tuning.trial_log import Trial, TrialLog

DEFAULTS = Trial({}, {}, [1.0, 1.2, 1.1])
STOPPED = Trial({"user_shrink": 2.0}, {}, [0.9])
WORSE = Trial({"user_shrink": 40.0}, {}, [1.1, 1.3, 1.2])
BETTER = Trial({"user_shrink": 1.0}, {}, [0.8, 1.0, 0.9])
FAILED = Trial({"user_shrink": 9.0}, {}, error="It <b>diverged")


def build_sweep(directory, trials, winner, held_out_best=1.05, p=1.0):
    fixed, trial_log = {"item_shrink": 7}, TrialLog(directory, "")
    trial_log.trials = trials
    space = SearchSpace("bias", MODEL_CLASSES["bias"].search_space, fixed, None)
    return Sweep(
        "bias", "rmse", fixed, space.defaults, space.ranges, trial_log, winner, 1.05, held_out_best, 500, p
    )


def test_when_the_defaults_win_their_values_are_shown_and_a_better_estimate_is_named(tmp_path):
    sweep = build_sweep(tmp_path, [DEFAULTS, STOPPED, WORSE, FAILED], DEFAULTS)
    assert sweep.to_yaml() == "# Searched\nuser_shrink: 5.0\n# Fixed\nitem_shrink: 7\n"
    assert sweep.table()["user_shrink"] == ["5", "2", "40", "9"]
    with render_html(render_report(sweep)) as page:
        expect(page.locator("li")).to_contain_text(
            [
                "No trial that ran on every fold beat them",
                "1 of 4 trials failed",
                "estimated to beat the selected trial: trial 2.",
                "item_shrink=7",
            ]
        )
        best, trials, others = page.locator("table").all()
        expect(best.locator("td")).to_contain_text(["user_shrink", "5", "5"])
        expect(best).not_to_contain_text("item_shrink")
        expect(others.get_by_role("row", name="item_shrink").locator("td")).to_have_text(
            ["item_shrink", "7", "you"]
        )
        expect(trials.locator(".best")).to_contain_text(["defaults, winner", "1.1000", "5"])
        expect(trials.locator("td:nth-child(2)")).to_have_text(
            ["1.1000", "≈1.00001 of 3 folds", "1.2000", ""]
        )
        expect(page.get_by_text("It <b>diverged", exact=True)).to_be_visible()
        assert_fits_phone_viewport(page)


@pytest.mark.parametrize(
    ("trials", "expected"),
    [([DEFAULTS, FAILED, FAILED], "Every other trial failed"), ([DEFAULTS], "No other trial was run")],
)
def test_the_defaults_do_not_win_when_no_other_trial_was_scored(tmp_path, trials, expected):
    sweep = build_sweep(tmp_path, trials, DEFAULTS)
    assert expected in str(sweep) and "beat" not in str(sweep)
    assert ("2 of 3 trials failed. The first error: It <b>diverged" in str(sweep)) == (FAILED in trials)
    assert "winner" not in render_report(sweep)


@pytest.mark.parametrize(
    ("held_out", "p", "expected", "is_win"),
    [
        (1.0, 0.01, "improvement is significant (p=0.01)", True),
        (1.0, 0.69, "not significant (p=0.69)", False),
        (1.1, 0.69, "not significant (p=0.69)", False),
        (1.1, 0.01, "defaults are significantly better (p=0.01)", False),
        (1.0, None, "may be noise", False),
    ],
)
def test_only_a_significant_held_out_improvement_is_a_win(tmp_path, held_out, p, expected, is_win):
    sweep = build_sweep(tmp_path, [DEFAULTS, STOPPED, BETTER], BETTER, held_out, p)
    assert "settings of trial 3" in str(sweep) and "estimate" not in str(sweep)
    assert expected in str(sweep)
    assert f"rmse {held_out:.4f} (defaults 1.0500), settings={sweep.settings}" in repr(sweep)
    html = render_report(sweep)
    assert ("winner" in html, 'class="best"' in html) == (is_win, is_win)
    assert sweep.table()["winner"] == [False, False, True]
    assert yaml.safe_load(sweep.to_yaml()) == {"user_shrink": 1.0, "item_shrink": 7}


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_the_defaults_round_trip_through_yaml(name):
    config = TrainConfig.from_settings(name)
    space = SearchSpace(name, config.get_search_space(ratings=True, lists=True), {}, None)
    assert space.ranges.keys() <= space.defaults.keys()
    assert TrainConfig.from_settings(name, yaml.safe_load(yaml.safe_dump(space.defaults))) == config
