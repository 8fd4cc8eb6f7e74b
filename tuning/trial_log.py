"""The finished trials of a sweep, persisted so that an interrupted sweep can resume."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from engine.core.errors import InputError
from engine.core.storage import Location, resolve_location, write_files

_FILE_NAME = "trials.json"


@dataclass
class Trial:
    settings: dict[str, Any]  # the searched settings; empty for the defaults
    point: dict[str, Any]  # the same as Optuna sampled them, with choices as indices
    folds: list[float] = field(default_factory=list)  # the metric on each fold that ran
    seconds: float = 0
    error: str | None = None

    def estimate_metric(self, baseline: list[float]) -> float:
        """Return the mean of the per-fold `baseline` plus the mean difference from it on the folds that ran.

        If every fold ran, that is the trial's own mean. It is NaN for a failed trial.
        """
        if self.error:
            return float("nan")
        difference = sum(self.folds) - sum(baseline[: len(self.folds)])
        return sum(baseline) / len(baseline) + difference / len(self.folds)


class TrialLog:
    """The trials in `directory`, the defaults first. `fingerprint` identifies the data and the options."""

    def __init__(self, directory: Location, fingerprint: str) -> None:
        self._directory, self._fingerprint = directory, fingerprint
        self.trials: list[Trial] = []
        fs, root = resolve_location(directory)
        if fs.exists(f"{root}/{_FILE_NAME}"):
            try:
                saved = orjson.loads(fs.cat_file(f"{root}/{_FILE_NAME}"))
                self.trials = [Trial(**trial) for trial in saved["trials"]]
                is_same_sweep = saved["fingerprint"] == fingerprint
            except ValueError, KeyError, TypeError:
                is_same_sweep = False
            if not is_same_sweep:
                raise InputError(f"{directory} holds a sweep of other reviews or options. Use another --out.")
        write_files(directory, {})  # fail before training if the directory is not writable

    def add(self, trial: Trial) -> None:
        """Append `trial`, and save the log."""
        self.trials.append(trial)
        saved = {"fingerprint": self._fingerprint, "trials": self.trials}
        write_files(self._directory, {_FILE_NAME: orjson.dumps(saved, option=orjson.OPT_INDENT_2)})

    def estimate_metric(self, trial: Trial) -> float:
        """Return `Trial.estimate_metric` of `trial`, with the defaults as the baseline."""
        return trial.estimate_metric(self.trials[0].folds)
