"""Running trials on Ray Tune: Optuna samples the settings, and ASHA stops weak trials between folds."""

import io
import logging
import math
import tempfile
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from engine.core.errors import InputError
from engine.evaluation.glossary import HIGHER_IS_BETTER
from engine.evaluation.relevance import RankingProtocol
from engine.evaluation.scoring import Scores
from engine.evaluation.splits import Folds
from engine.workflows.cluster import run_tasks
from engine.workflows.config import TrainConfig
from engine.workflows.fold_training import Placement, score_fold
from engine.workflows.resources import WorkerResources
from tuning.search_space import SearchSpace
from tuning.trial_log import Trial, TrialLog

log = logging.getLogger("multicrit")

_STARTUP_TRIALS = 6  # sampled at random, before TPE has enough observations


@dataclass(frozen=True)
class Objective:
    """One metric of a model as a function of its searched settings, and the resources to compute it."""

    model: str
    seed: int
    fixed: Mapping[str, Any]
    metric: str
    protocol: RankingProtocol
    placement: Placement
    resources: dict[str, float]  # reserved by each trial's own process
    max_concurrency: int

    @property
    def sign(self) -> int:
        """The factor that turns the metric into a loss."""
        return -1 if self.metric in HIGHER_IS_BETTER else 1

    def compute_scores(self, folds: Folds, fold: int, settings: Mapping[str, Any]) -> Scores:
        """Return the scores of `settings` on index `fold` of `folds`. The metric in them is finite."""
        config = TrainConfig.from_settings(self.model, {**self.fixed, **settings}, self.seed)
        scores = score_fold(folds, fold, config, self.protocol, self.placement, self.metric == "fit_seconds")
        if not math.isfinite(scores.values.get(self.metric, math.nan)):
            defined = ", ".join(name for name, value in scores.values.items() if math.isfinite(value))
            raise InputError(f"{self.model} has no metric {self.metric!r} on this data. It has {defined}.")
        return scores

    def score_in_parallel(self, folds: Folds, cases: list[tuple[int, dict[str, Any]]]) -> list[Scores]:
        """Return `compute_scores` on `folds` for each (fold, settings) of `cases`, run as Ray tasks."""
        folds_ref = ray.put(folds)
        calls = [(self, folds_ref, *case) for case in cases]
        scores = dict(run_tasks(Objective.compute_scores, calls, self.resources, self.max_concurrency))
        return [scores[index] for index in range(len(cases))]


def run_search(
    objective: Objective, folds: Folds, space: SearchSpace, trial_log: TrialLog, trial_count: int
) -> None:
    """Optimise `objective` on `folds` over `space`, until `trial_log` has `trial_count` trials.

    The log must already hold the trial of the defaults.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = (objective.seed + len(trial_log.trials)) % 2**32  # a resumed sweep must not sample the same points
    sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed)
    searcher = OptunaSearch(space.distributions, metric="loss", mode="min", sampler=sampler)
    for trial in trial_log.trials[1:]:
        if not trial.error:
            searcher.add_evaluated_point(trial.point, objective.sign * trial_log.estimate_metric(trial))
    trainable = tune.with_parameters(
        _run_trial, objective=objective, folds=folds, space=space, baseline=trial_log.trials[0].folds
    )
    tune_config = tune.TuneConfig(
        search_alg=searcher,
        scheduler=ASHAScheduler(metric="loss", mode="min", max_t=len(folds.names), reduction_factor=3),
        num_samples=trial_count - len(trial_log.trials),
        max_concurrent_trials=objective.max_concurrency,
        reuse_actors=True,
    )
    recorder = _TrialRecorder(trial_log, objective.metric, space, trial_count)
    # Tune prints the path of its own results, which are discarded.
    with tempfile.TemporaryDirectory() as storage_path, redirect_stdout(io.StringIO()):
        tune.Tuner(
            # Tune requires a non-empty resource request, even if only the trial's workers need resources.
            tune.with_resources(trainable, {"memory": 1 << 20, **objective.resources}),
            tune_config=tune_config,
            run_config=tune.RunConfig(storage_path=storage_path, verbose=0, callbacks=[recorder]),
        ).fit()
    if len(trial_log.trials) < trial_count:
        raise KeyboardInterrupt  # Tune handled SIGINT, and returned early


def _run_trial(
    point: dict[str, Any], objective: Objective, folds: Folds, space: SearchSpace, baseline: list[float]
) -> None:
    trial, start = Trial(space.decode_point(point), point), time.perf_counter()
    for fold in range(len(folds.names)):
        try:
            if isinstance(objective.placement, WorkerResources):
                # Run as a task, so that the workers are scheduled outside the trial's placement group.
                (scores,) = objective.score_in_parallel(folds, [(fold, trial.settings)])
            else:
                scores = objective.compute_scores(folds, fold, trial.settings)
            trial.folds.append(scores.values[objective.metric])
        except InputError as error:
            trial.error = str(error)
        trial.seconds = time.perf_counter() - start
        loss = objective.sign * trial.estimate_metric(baseline)
        tune.report({"loss": loss, "trial": asdict(trial), "done": bool(trial.error)})


class _TrialRecorder(tune.Callback):
    def __init__(self, trial_log: TrialLog, metric: str, space: SearchSpace, trial_count: int) -> None:
        self._trial_log, self._metric, self._space, self._trial_count = trial_log, metric, space, trial_count

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """See `tune.Callback.on_trial_complete`."""
        self._record(Trial(**trial.last_result["trial"]))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """See `tune.Callback.on_trial_error`."""
        traceback = Path(trial.error_file).read_text() if trial.error_file else ""
        cause = traceback.strip().rpartition("\n")[2] or "its process died"
        self._record(Trial(self._space.decode_point(trial.config), trial.config, error=cause))

    def _record(self, trial: Trial) -> None:
        self._trial_log.add(trial)
        result = (
            f"{self._metric} {self._trial_log.estimate_metric(trial):.4f} after {len(trial.folds)} fold(s)"
        )
        log.info("Trial %d of %d: %s", len(self._trial_log.trials), self._trial_count, trial.error or result)
