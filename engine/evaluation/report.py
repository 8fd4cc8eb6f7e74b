"""An evaluation as one HTML page."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from engine.core.errors import format_count
from engine.evaluation import html_page as html
from engine.evaluation.comparison import Comparison
from engine.evaluation.conclusion import summarize_evaluation
from engine.evaluation.glossary import RANKING_METRICS, define_metric, get_direction
from engine.evaluation.html_page import Cell

HEADLINE_METRICS = ("rmse", "mae", "mae_stars", "ndcg", "ndcg_loved")
EXPOSURE_METRICS = (
    "coverage",
    "popularity_bias",
)  # shown beside the headline metrics, with no test against the reference
_MIN_BIN_COUNT = 20


def render_report(evaluation: Comparison) -> str:
    """Return the HTML report of `evaluation`."""
    about = evaluation.about
    by_segment = [
        f"{name}_{users}" for users in ("new", "returning") for name in ("rmse", "mae", "mae_stars")
    ]
    by_criterion = [f"{name}.{criterion}" for name in ("rmse", "mae") for criterion in about["criteria"]]
    summary = (
        "Highlighted: the best value of each metric and any that is not significantly worse, unless that is "
        "every model. Under each metric's name is its sample size."
    )
    if len(about["folds"]) > 1:
        summary += " Each figure is the mean ± standard deviation over the folds."
    render_section = partial(_render_section, evaluation)
    return html.render_page(
        "multicrit evaluation",
        html.render_list(summarize_evaluation(evaluation)),
        html.render_paragraph(_describe_data(about)),
        render_section("Summary", summary, [*HEADLINE_METRICS, *EXPOSURE_METRICS, "fit_seconds"]),
        _render_fold_plots(evaluation),
        _render_significance(evaluation),
        render_section("New and returning users", "Users without and with a training history.", by_segment),
        render_section("Criteria", "The errors of each criterion, on its own scale.", by_criterion),
        render_section("Classification and calibration", "", ["fcp", "f1", "f2", "log_loss", "ece"]),
        render_section(f"Top-{about['k']} ranking", _describe_relevance(about), RANKING_METRICS),
        _render_calibration(evaluation),
    )


def _describe_data(about: dict[str, Any]) -> str:
    rows = " and ".join(format_count(about[name], name) for name in ("reviews", "events") if about[name])
    dates = ", dated {} to {}".format(*about["test_dates"]) if about["test_dates"] else ""
    test_rows = format_count(about["test_rows"], "rows")
    return f"{rows} from {about['source']}. Split: {about['split']}. Tested on {test_rows}{dates}."


def _describe_relevance(about: dict[str, Any]) -> str:
    sentences = ["The whole catalogue is ranked, excluding each user's training items."]
    if about["kinds"]:
        sentences.append(f"Only these kinds count: {', '.join(about['kinds'])}.")
    if about["events"]:
        sentences.append("A positive event is relevant, unless the user has rejected its item.")
    if about["reviews"]:
        liked, loved = about["liked"], about["loved"]
        sentences.append(
            f"A review is liked, and so relevant, at {liked:g} or more; loved at {loved:g} or more."
        )
    return " ".join(sentences)


def _render_section(evaluation: Comparison, title: str, note: str, metrics: Sequence[str]) -> str:
    """Return a table of those `metrics` that some model has, with their definitions."""
    metrics = [metric for metric in metrics if evaluation.select_metric(metric)]
    if not metrics:
        return ""
    models = [model for model, results in evaluation.results.items() if results.keys() & set(metrics)]
    table = html.render_table(["metric", *models], (_build_row(evaluation, name, models) for name in metrics))
    definitions = {metric: text for metric in metrics if (text := define_metric(metric))}
    return html.render_heading(title, note) + table + html.render_definitions(definitions)


def _build_row(evaluation: Comparison, metric: str, models: list[str]) -> list[Cell]:
    """Highlight the leaders, and every value that rounds to a leader's, unless that is every model."""
    results = evaluation.select_metric(metric)
    digits = 1 if metric == "fit_seconds" else 4
    means = {model: round(result["mean"], digits) for model, result in results.items()}
    leading_means = {means[model] for model in evaluation.leaders.get(metric, ())}
    highlighted_means = leading_means if leading_means < set(means.values()) else set()
    cells = {}
    for model, result in results.items():
        std = "" if result["std"] is None else f"±{result['std']:.{digits}f}"
        cells[model] = Cell(f"{means[model]:.{digits}f}", std, means[model] in highlighted_means)
    return [Cell(metric, _format_sample_size(metric, results)), *(cells.get(m, Cell("")) for m in models)]


def _format_sample_size(metric: str, results: dict[str, dict[str, Any]]) -> str:
    """Return a range if the sizes differ, as they do between saved versions that know different users."""
    counts = sorted({result["count"] for result in results.values() if "count" in result})
    if not counts:
        return ""
    unit = "users" if metric in RANKING_METRICS else "reviews"
    return (f"{counts[0]:,} to " if len(counts) > 1 else "") + format_count(counts[-1], unit)


def _render_significance(evaluation: Comparison) -> str:
    columns = evaluation.format_significance(HEADLINE_METRICS)
    models = columns.pop("model")
    if not columns:
        return ""
    note = (
        f"The number of folds in which each model beat {evaluation.reference}, "
        "and the p-value of a two-sided paired t-test over users."
    )
    rows = ([Cell(name), *map(Cell, cells)] for name, cells in columns.items())
    table = html.render_table(["metric", *models], rows)
    return html.render_heading(f"Against {evaluation.reference}", note) + table


def _render_fold_plots(evaluation: Comparison) -> str:
    plots = "".join(
        html.render_plot(f"{name} by model", partial(_draw_folds, evaluation, name), 0.9 + 0.3 * len(results))
        for name in HEADLINE_METRICS
        if (results := evaluation.select_metric(name))
    )
    return html.render_paragraph("Each dot is one fold, and the bar is their mean.") + plots if plots else ""


def _draw_folds(evaluation: Comparison, metric: str, axes: Any) -> None:
    results = evaluation.select_metric(metric)
    for y, (model, result) in enumerate(results.items()):
        color = _get_color(evaluation, model)
        axes.plot(result["folds"], [y] * len(result["folds"]), "o", alpha=0.45, color=color)
        axes.plot(result["mean"], y, "|", markersize=16, markeredgewidth=2, color="black")
    axes.set_yticks(range(len(results)), map(_truncate_label, results))
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=3)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.figure.suptitle(f"{metric} ({get_direction(metric)} is better)", fontsize=10)


def _render_calibration(evaluation: Comparison) -> str:
    if not evaluation.calibration:
        return ""
    note = (
        f"A calibrated model lies on the diagonal. Each point is a bin of {_MIN_BIN_COUNT} reviews or more."
    )
    plot = html.render_plot("Calibration by model", partial(_draw_calibration, evaluation), 3.4)
    return html.render_heading("Reliability diagram", note) + plot


def _draw_calibration(evaluation: Comparison, axes: Any) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for model, bins in evaluation.calibration.items():
        counts, confidence, hits = np.array(bins)[:, np.array(bins[0]) >= _MIN_BIN_COUNT]
        color = _get_color(evaluation, model)
        axes.plot(confidence / counts, hits / counts, "o-", label=_truncate_label(model), color=color)
    axes.set(xlabel="probability of the top rating", ylabel="accuracy")
    axes.legend()


def _get_color(evaluation: Comparison, model: str) -> str:
    return f"C{list(evaluation.results).index(model)}"


def _truncate_label(name: str) -> str:
    """Keep the end, which is where the paths of bundles differ."""
    return name if len(name) <= 16 else "..." + name[-15:]
