"""The result of a sweep, as sentences, a table of trials and a settings file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from engine.evaluation.comparison import SIGNIFICANCE_LEVEL, format_p_value
from engine.evaluation.glossary import HIGHER_IS_BETTER
from tuning.trial_log import Trial, TrialLog


@dataclass(frozen=True)
class Sweep:
    """The result of `tune`.

    Attributes:
        fixed: the settings that the user fixed, in every trial including the defaults.
        defaults: the default of every other setting, searched or not.
        space: the range or the choices of each searched setting.
        winner: the best of the trials that ran on every fold.
        held_out_defaults, held_out_best: the metric of the defaults and of `winner` on the `held_out_rows`.
        held_out_p: the p-value of a paired t-test between those; None if the metric has no per-user terms.
    """

    model: str
    metric: str
    fixed: Mapping[str, Any]
    defaults: Mapping[str, Any]
    space: Mapping[str, Any]
    trial_log: TrialLog
    winner: Trial
    held_out_defaults: float
    held_out_best: float
    held_out_rows: int
    held_out_p: float | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The selected and the fixed settings, as `train` takes them."""
        return {**self.fixed, **self.get_searched_settings(self.winner)}

    @property
    def is_conclusive(self) -> bool:
        """Whether the defaults beat another trial, or the winner beat them significantly on held-out rows."""
        if self.get_status(self.winner) == "defaults":
            return any(not trial.error for trial in self.trial_log.trials[1:])
        is_significant = self.held_out_p is not None and self.held_out_p < SIGNIFICANCE_LEVEL
        return is_significant and self._is_better(self.held_out_best, self.held_out_defaults)

    def __str__(self) -> str:
        return "\n".join(self.summarize())

    def __repr__(self) -> str:
        return (
            f"<Sweep of {self.model}, {len(self.trial_log.trials)} trial(s): held-out {self.metric} "
            f"{self.held_out_best:.4f} (defaults {self.held_out_defaults:.4f}), settings={self.settings}>"
        )

    def get_searched_settings(self, trial: Trial) -> dict[str, Any]:
        """Return the value of each searched setting in `trial`."""
        return {name: self.defaults[name] for name in self.space} | trial.settings

    def get_status(self, trial: Trial) -> str:
        """Return whether `trial` is the "defaults", or "finished", "stopped" early or "failed"."""
        defaults = self.trial_log.trials[0]
        if trial is defaults:
            return "defaults"
        return (
            "failed" if trial.error else "finished" if len(trial.folds) == len(defaults.folds) else "stopped"
        )

    def summarize(self) -> list[str]:
        """Return the conclusion, as sentences."""
        trials, estimate = self.trial_log.trials, self.trial_log.estimate_metric
        held_out = f"on {self.held_out_rows:,} held-out rows"
        result = f"{self.model}: {self.metric} {self.held_out_best:.4f}"
        if self.get_status(self.winner) == "defaults":
            sentences = [f"{result} with the defaults, {held_out}. {self._explain_defaults()}"]
        else:
            sentences = [
                f"{result} with the settings of trial {1 + trials.index(self.winner)}, and "
                f"{self.held_out_defaults:.4f} with the defaults, {held_out}. {self._describe_difference()}"
            ]
        if errors := [trial.error for trial in trials if trial.error]:
            sentences.append(f"{len(errors)} of {len(trials)} trials failed. The first error: {errors[0]}")
        if promising := [
            str(number)
            for number, trial in enumerate(trials, 1)
            if self.get_status(trial) == "stopped" and self._is_better(estimate(trial), estimate(self.winner))
        ]:
            sentences.append(
                f"Stopped early, but estimated to beat the selected trial: trial {', '.join(promising)}."
                " Only a trial that ran on every fold can be selected."
            )
        if self.fixed:
            fixed = ", ".join(f"{name}={format_setting(value)}" for name, value in self.fixed.items())
            sentences.append(f"Fixed in every trial, including the defaults: {fixed}.")
        return sentences

    def table(self) -> dict[str, list[Any]]:
        """Return the columns of trials.csv, with the trials in order of completion."""
        trials = self.trial_log.trials
        settings = [self.get_searched_settings(trial) for trial in trials]
        return {
            "trial": list(range(1, len(trials) + 1)),
            "status": [self.get_status(trial) for trial in trials],
            self.metric: [self.trial_log.estimate_metric(trial) for trial in trials],
            "folds": [len(trial.folds) for trial in trials],
            "seconds": [round(trial.seconds, 1) for trial in trials],
            **{name: [format_setting(values[name]) for values in settings] for name in self.space},
            "error": [trial.error or "" for trial in trials],
            "winner": [trial is self.winner for trial in trials],
        }

    def to_yaml(self) -> str:
        """Return `settings` as the text of best.yaml."""
        groups = {"Searched": self.get_searched_settings(self.winner), "Fixed": dict(self.fixed)}
        return "".join(f"# {title}\n{yaml.safe_dump(group)}" for title, group in groups.items() if group)

    def _explain_defaults(self) -> str:
        if self.is_conclusive:
            return "No trial that ran on every fold beat them."
        cause = "Every other trial failed" if self.trial_log.trials[1:] else "No other trial was run"
        return f"{cause}, so nothing was compared with them."

    def _describe_difference(self) -> str:
        if self.held_out_p is None:
            return f"{self.metric} has no paired test, so the difference may be noise."
        test = format_p_value(self.held_out_p)
        if self.is_conclusive:
            return f"The improvement is significant ({test})."
        if self.held_out_p < SIGNIFICANCE_LEVEL:
            return f"The gain did not generalise: the defaults are significantly better ({test})."
        return f"The difference is not significant ({test}), so the defaults may be as good."

    def _is_better(self, value: float, other: float) -> bool:
        return value > other if self.metric in HIGHER_IS_BETTER else value < other


def format_setting(value: Any) -> str:
    """Return a setting's `value` as `--set` would take it."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
