"""A sweep as one HTML page."""

from functools import partial
from typing import Any

import numpy as np

from engine.evaluation import html_page as html
from engine.evaluation.glossary import define_metric, get_direction
from engine.evaluation.html_page import Cell
from tuning.results import Sweep, format_setting
from tuning.trial_log import Trial

_MARKERS: dict[str, dict[str, Any]] = {
    "finished": {"marker": "o", "color": "C0"},
    "stopped": {"marker": "o", "color": "C0", "markerfacecolor": "none"},
    "defaults": {"marker": "s", "color": "grey"},
    "selected": {"marker": "*", "color": "C2", "markersize": 14, "zorder": 3},
}


def render_report(sweep: Sweep) -> str:
    """Return the HTML report of `sweep`."""
    definition = define_metric(sweep.metric)
    return html.render_page(
        "multicrit sweep",
        html.render_list(sweep.summarize()),
        html.render_definitions({sweep.metric: definition} if definition else {}),
        _render_selected_settings(sweep),
        _render_trials(sweep),
        _render_plots(sweep),
        _render_constant_settings(sweep),
    )


def _render_selected_settings(sweep: Sweep) -> str:
    rows = (
        [
            Cell(name, _format_range(sweep.space[name])),
            Cell(format_setting(value), highlighted=sweep.is_conclusive),
            Cell(format_setting(sweep.defaults[name])),
        ]
        for name, value in sweep.get_searched_settings(sweep.winner).items()
    )
    heading = html.render_heading("Selected settings", "Under each setting is its search range.")
    return heading + html.render_table(["setting", "selected", "default"], rows)


def _format_range(spec: Any) -> str:
    if isinstance(spec, list):
        return " or ".join(map(format_setting, spec))
    return f"{format_setting(spec['low'])} to {format_setting(spec['high'])}"


def _render_constant_settings(sweep: Sweep) -> str:
    defaults = {name: value for name, value in sweep.defaults.items() if name not in sweep.space}
    rows = (
        [Cell(name), Cell(format_setting(value)), Cell(source)]
        for source, settings in (("you", sweep.fixed), ("default", defaults))
        for name, value in settings.items()
    )
    heading = html.render_heading("Settings that were not searched", "They were the same in every trial.")
    return heading + html.render_table(["setting", "value", "set by"], rows)


def _render_trials(sweep: Sweep) -> str:
    trials = sweep.trial_log.trials
    note = (
        f"The mean {sweep.metric} over {len(trials[0].folds)} cross-validation folds; "
        f"{get_direction(sweep.metric)} is better. ≈ marks an estimate, for a trial that was stopped early: "
        "the defaults' mean, plus the trial's mean difference from them on the folds that it ran."
    )
    rows = (_build_trial_row(sweep, number, trial) for number, trial in enumerate(trials, 1))
    table = html.render_table(["trial", sweep.metric, *sweep.space, "seconds"], rows)
    errors = {f"Trial {number}": trial.error for number, trial in enumerate(trials, 1) if trial.error}
    return html.render_heading("Trials", note) + table + html.render_definitions(errors)


def _build_trial_row(sweep: Sweep, number: int, trial: Trial) -> list[Cell]:
    status, won = sweep.get_status(trial), trial is sweep.winner and sweep.is_conclusive
    estimate = "" if trial.error else f"{sweep.trial_log.estimate_metric(trial):.4f}"
    folds = f"{len(trial.folds)} of {len(sweep.trial_log.trials[0].folds)} folds"
    label = status
    if trial is sweep.winner:
        label = ("defaults, " if status == "defaults" else "") + ("winner" if won else "selected")
    texts = [*map(format_setting, sweep.get_searched_settings(trial).values()), f"{trial.seconds:.1f}"]
    return [
        Cell(str(number), label, won),
        Cell(f"≈{estimate}", folds) if status == "stopped" else Cell(estimate, highlighted=won),
        *(Cell(text, highlighted=won) for text in texts),
    ]


def _render_plots(sweep: Sweep) -> str:
    note = (
        "The star is the selected trial, and the square and the line are the defaults. "
        "Hollow points are the estimates of stopped trials."
    )
    plots = (
        html.render_plot(f"{sweep.metric} by {setting or 'trial'}", partial(_draw_trials, sweep, setting))
        for setting in (None, *sweep.space)
    )
    return html.render_heading("By trial and by setting", note) + "".join(plots)


def _draw_trials(sweep: Sweep, setting: str | None, axes: Any) -> None:
    """Plot the metric against `setting` or, if that is None, against the trial number."""
    trial_log, spec = sweep.trial_log, sweep.space[setting] if setting else None
    for number, trial in enumerate(trial_log.trials, 1):
        x = _get_coordinate(sweep.get_searched_settings(trial)[setting], spec) if setting else number
        if not trial.error and x is not None:
            marker = _MARKERS["selected" if trial is sweep.winner else sweep.get_status(trial)]
            axes.plot(x, trial_log.estimate_metric(trial), **marker)
    axes.axhline(trial_log.estimate_metric(trial_log.trials[0]), color="grey", linewidth=1)
    axes.set(xlabel=setting or "trial", ylabel=sweep.metric)
    axes.ticklabel_format(axis="y", useOffset=False)
    if spec is None:
        axes.locator_params(axis="x", integer=True, nbins=6)
    elif isinstance(spec, list):
        axes.set_xticks(range(len(spec)), [format_setting(choice).replace(", ", ",\n") for choice in spec])
    elif spec.get("log"):
        ticks = np.geomspace(float(spec["low"]), float(spec["high"]), 4)
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{float(f'{tick:.3g}'):g}" for tick in ticks])
        axes.minorticks_off()


def _get_coordinate(value: Any, spec: Any) -> float | None:
    """Return the position of `value` on a setting's axis, or None for a default that is not on it."""
    if isinstance(spec, list):
        return spec.index(value) if value in spec else None
    return None if value is None or (spec.get("log") and value <= 0) else value
