"""Several models' scores on the same folds, with significance tests between them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from engine.core.arrays import Array
from engine.evaluation.glossary import DESCRIPTIVE_METRICS, HIGHER_IS_BETTER
from engine.evaluation.scoring import Scores

if TYPE_CHECKING:
    import pandas as pd

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Comparison:
    """The metrics of several models on the same test rows.

    Attributes:
        about: the data, the split and the ranking protocol.
        reference: the model that the others are tested against.
        results: by model and metric: `folds`, `mean`, `std`, `count` and, against `reference`, `won` and `p`.
        calibration: by model, the sum over folds of `metrics.compute_calibration_bins`.
        rankings: for `rmse` and `ndcg`: the `models`, best first, and `p` between the first two.
        leaders: by metric: the best model, then those not significantly worse, with `p` against the best.
        derived_columns: the `role` and `name` of each column computed from the interactions, and the
            `fold_count` of the folds that excluded it.
    """

    about: dict[str, Any]
    reference: str
    results: dict[str, dict[str, dict[str, Any]]]
    calibration: dict[str, list[list[float]]]
    rankings: dict[str, dict[str, Any]]
    leaders: dict[str, dict[str, float]]
    derived_columns: list[dict[str, Any]]

    @classmethod
    def from_scores(
        cls, about: dict[str, Any], scores: Mapping[str, Sequence[Scores]], reference: str
    ) -> Self:
        """Return the comparison of `scores`, by model and fold, with the given `about` and `reference`."""
        results, calibration, rankings, leaders = {}, {}, {}, {}
        for model, folds in scores.items():
            results[model] = _summarize_folds(folds, [] if model == reference else scores[reference])
            if bins := [fold.calibration for fold in folds if fold.calibration is not None]:
                calibration[model] = np.sum(bins, 0).tolist()
        for metric in dict.fromkeys(metric for by_metric in results.values() for metric in by_metric):
            if metric in DESCRIPTIVE_METRICS:
                continue
            means = {model: results[model][metric]["mean"] for model in results if metric in results[model]}
            best, *others = sorted(means, key=means.__getitem__, reverse=metric in HIGHER_IS_BETTER)
            p_values = {model: compute_p_value(metric, scores[best], scores[model]) for model in others}
            leaders[metric] = {best: 1.0} | {
                model: p for model, p in p_values.items() if p >= SIGNIFICANCE_LEVEL
            }
            if metric in ("rmse", "ndcg"):
                rankings[metric] = {"models": [best, *others], "p": p_values[others[0]] if others else None}
        fold_counts = Counter[tuple[str, str]]()
        for fold in scores[reference]:
            fold_counts.update({column: int(excluded) for column, excluded in fold.derived_columns.items()})
        derived = [{"role": role, "name": name, "fold_count": n} for (role, name), n in fold_counts.items()]
        return cls(about, reference, results, calibration, rankings, leaders, derived)

    def __repr__(self) -> str:
        summary = self.table()[list(self.rankings)].round(4).to_string() if self.rankings else "No metrics."
        return f"<Evaluation on {self.about['test_rows']:,} test rows; {self.about['split']}>\n{summary}"

    def select_metric(self, metric: str) -> dict[str, dict[str, Any]]:
        """Return the results of `metric`, by model, for the models that have it."""
        return {model: results[metric] for model, results in self.results.items() if metric in results}

    def table(self) -> "pd.DataFrame":
        """Return the means over folds, with a row for each model and a column for each metric."""
        import pandas as pd

        means = [{metric: row[metric]["mean"] for metric in row} for row in self.results.values()]
        return pd.DataFrame(means, pd.Index(self.results, name="model"))

    def format_means(self, metrics: Sequence[str]) -> dict[str, list[str]]:
        """Return "mean ±std" of `metrics` as text columns, omitting empty rows and columns."""
        columns = {"model": [model for model in self.results if self.results[model].keys() & set(metrics)]}
        for metric in metrics:
            if results := self.select_metric(metric):
                columns[metric] = [_format_mean(results[m]) if m in results else "" for m in columns["model"]]
        return columns

    def format_significance(self, metrics: Sequence[str]) -> dict[str, list[str]]:
        """Return the folds won against the reference and the p-value, in `metrics`, as text columns."""
        columns = {"model": [model for model in self.results if model != self.reference]}
        for metric in metrics:
            results = [self.results[model].get(metric, {}) for model in columns["model"]]
            if any("p" in result for result in results):
                columns[metric] = [_format_wins(result) if "p" in result else "" for result in results]
        return columns


def compute_p_value(metric: str, first: Sequence[Scores], second: Sequence[Scores]) -> float:
    """Return the p-value of the difference in `metric` between the per-fold scores `first` and `second`.

    The test is paired over users or, for a metric with no per-user terms, over folds.
    """
    pairs = list(zip(first, second, strict=True))
    terms = [(a.terms[metric], b.terms[metric]) for a, b in pairs if metric in a.terms]
    if not terms:
        by_fold = [a.values.get(metric, np.nan) - b.values.get(metric, np.nan) for a, b in pairs]
        return run_paired_test(np.arange(len(pairs)), np.array(by_fold))
    # Folds have equal weight, as in the reported mean. Otherwise the test could favour the other model.
    differences = [(a - b) / max(np.isfinite(a - b).sum(), 1) for (_, a), (_, b) in terms]
    return run_paired_test(np.concatenate([users for (users, _), _ in terms]), np.concatenate(differences))


def run_paired_test(users: Array, differences: Array) -> float:
    """Return the two-sided t-test's p-value for (N,) `differences`, summed within (N,) `users`.

    One user's reviews are not independent samples, so each user is one observation.
    """
    from scipy.special import stdtr

    is_defined = np.isfinite(differences)
    totals = np.bincount(np.unique(users[is_defined], return_inverse=True)[1], differences[is_defined])
    if len(totals) < 2 or not totals.any():
        return 1.0
    standard_error = totals.std(ddof=1) / np.sqrt(len(totals))
    if standard_error <= 1e-12 * abs(
        totals.mean()
    ):  # t is undefined for equal differences: use the sign test
        return 2 * 0.5 ** len(totals)
    return float(2 * stdtr(len(totals) - 1, -abs(totals.mean()) / standard_error))


def format_p_value(p: float) -> str:
    """Return `p` as text, such as "p=0.04"."""
    return "p<0.001" if p < 0.001 else f"p={p:.2g}"


def _summarize_folds(folds: Sequence[Scores], reference: Sequence[Scores]) -> dict[str, dict[str, Any]]:
    """Return one model's entry in `Comparison.results`, without the metrics that no fold defines."""
    results = {}
    for metric in dict.fromkeys(metric for fold in folds for metric in fold.values):
        values = np.array([fold.values.get(metric, np.nan) for fold in folds])
        defined = values[np.isfinite(values)]
        if not len(defined):
            continue
        std = float(defined.std(ddof=1)) if len(defined) > 1 else None
        result = results[metric] = {"mean": float(defined.mean()), "std": std, "folds": values.tolist()}
        if count := sum(fold.counts.get(metric, 0) for fold in folds):
            result["count"] = count
        baseline = np.array([fold.values.get(metric, np.nan) for fold in reference])
        if np.isfinite(baseline).any():
            result["won"] = int(
                (values > baseline if metric in HIGHER_IS_BETTER else values < baseline).sum()
            )
            if any(metric in fold.terms for fold in folds):
                result["p"] = compute_p_value(metric, folds, reference)
    return results


def _format_mean(result: Mapping[str, Any]) -> str:
    return f"{result['mean']:.4f}" + ("" if result["std"] is None else f" ±{result['std']:.4f}")


def _format_wins(result: Mapping[str, Any]) -> str:
    return f"{result['won']}/{len(result['folds'])}, {format_p_value(result['p'])}"
