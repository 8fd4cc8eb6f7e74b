"""The content of an evaluation's report, as a browser renders it."""

import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from engine import evaluate
from engine.evaluation.conclusion import summarize_evaluation
from engine.evaluation.glossary import define_metric
from engine.evaluation.report import render_report
from tests.deployments.browser import assert_fits_phone_viewport, render_html
from tests.planted import generate_planted_reviews

BIAS = {"model": "bias", "retriever": "popular"}


@pytest.fixture(scope="module")
def reviews():
    """Over 100 days, of which the last 20 hold a fifth. The last 30 reviews are by new users."""
    frame = generate_planted_reviews().train.sample(2000, random_state=0).reset_index(drop=True)
    frame["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index // 20, "D")
    frame.loc[1970:, "user"] = [f"new{n}" for n in range(30)]
    frame.loc[1993:, "food"] = np.nan
    return frame


@pytest.fixture(scope="module")
def result(reviews):
    settings = {"lazy": BIAS | {"user_shrink": 1e6}, "bias": BIAS}
    return evaluate(reviews, ["lazy", "bias", "popular"], settings, split="time", workers=1)


def test_each_metric_has_its_sample_size_and_the_split_its_dates(result, reviews):
    train, test = reviews[:1600], reviews[1600:]
    new_user_count = (~test.user.isin(train.user)).sum()
    expected = {
        "rmse": 400,
        "mae_new": new_user_count,
        "mae_returning": 400 - new_user_count,
        "rmse.food": 393,
        "fcp": (test.groupby("user").overall.transform("nunique") > 1).sum(),
        "ndcg": test[test.overall >= 3].user.nunique(),
    }
    assert {name: result.results["bias"][name]["count"] for name in expected} == expected
    assert result.about["split"].endswith("after 2024-03-20")
    assert (result.about["test_rows"], result.about["test_dates"]) == (400, ["2024-03-21", "2024-04-09"])


def test_the_report_starts_with_its_conclusion_and_shows_every_metric(result):
    table = result.table()
    with render_html(render_report(result)) as page:
        expected_conclusion = f"Rating prediction: bias is best, with rmse {table.rmse['bias']:.4f} against"
        expect(page.locator("h1 + ul li").first).to_contain_text(expected_conclusion)
        expect(page.locator("h1 + ul + p")).to_contain_text("after 2024-03-20")
        names = {cell.partition("\n")[0] for cell in page.locator("td:first-child").all_inner_texts()}
        assert names == set(table.columns) > {"mae_new"}
        defined = set(page.locator("dt").all_inner_texts())
        assert defined == set(filter(define_metric, names))
        assert {
            name.partition(".")[0].removesuffix("_new").removesuffix("_returning") for name in names
        } <= defined
        for name, best in (("rmse", table.rmse.min()), ("ndcg", table.ndcg.max())):
            row = page.get_by_role("row", name=name).first
            highlighted = {f"{table[name][model]:.4f}" for model in result.leaders[name]}
            assert f"{best:.4f}" in highlighted
            is_tie = len(highlighted) == table[name].round(4).nunique()
            assert set(row.locator(".best").all_inner_texts()) == (set() if is_tie else highlighted)
        expect(page.get_by_role("row", name="rmse").first.locator(".best")).to_have_count(1)
        expect(page.get_by_role("row", name="rmse").first).to_contain_text("400 reviews")
        assert_fits_phone_viewport(page)


def test_equal_models_do_not_differ_significantly_and_neither_is_highlighted(reviews):
    days_as_order = reviews.assign(date=reviews.index // 20)
    twins = {"bias": BIAS, "<b>twin": BIAS}
    result = evaluate(days_as_order, list(twins), twins, split="time", k=0, workers=1)
    (sentence,) = summarize_evaluation(result)
    assert sentence.startswith("Rating prediction: bias and <b>twin do not differ significantly")
    assert result.about["split"].endswith("after time 79") and result.about["test_dates"] is None
    page = render_report(result)
    assert "<b>" not in page and not re.search(r'class="best">\d\.\d{4}', page)
