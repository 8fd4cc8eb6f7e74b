"""`tune`: search by cross-validation, test the result on held-out rows, and refit on all rows."""

import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from engine.bundle.transaction import open_writable_store
from engine.core.errors import InputError, format_names
from engine.core.storage import Location, to_absolute_location, write_files
from engine.data.read import Reviews, to_reviews
from engine.data.readers.output import write_tables
from engine.data.readers.sources import Source
from engine.evaluation.comparison import compute_p_value
from engine.evaluation.glossary import RANKING_METRICS
from engine.evaluation.relevance import RankingProtocol, normalize_kinds
from engine.evaluation.splits import Folds, make_folds, make_nested_folds
from engine.models.registry import DEFAULT_MODEL
from engine.workflows.cluster import check_resources, open_ray_session, select_device
from engine.workflows.config import RETRIEVER, TrainConfig
from engine.workflows.fold_training import Placement
from engine.workflows.resources import WorkerResources
from engine.workflows.train import train
from tuning.report import render_report
from tuning.results import Sweep
from tuning.trial_log import Trial, TrialLog

log = logging.getLogger("multicrit")


def tune(
    reviews: Reviews | Source,
    out: Location,
    model: str = DEFAULT_MODEL,
    settings: Mapping[str, Any] | None = None,
    *,
    events: Source = None,
    event: str | Sequence[str] = (),
    retriever: str | None = None,
    space: Mapping[str, Any] | None = None,
    metric: str | None = None,
    trials: int = 20,
    folds: int = 5,
    seed: int = 0,
    workers: int | None = None,
    trial_workers: int = 1,
    gpu: bool = False,
    gpu_share: float = 0.25,
    address: str | None = None,
) -> Sweep:
    """Search a model's hyperparameters, and train it on all rows with the best.

    Args:
        reviews: the result of `read_reviews`, or any source that it accepts. None if there are only `events`.
        out: the directory for the trials, the report, best.yaml and the bundle. A sweep in it is resumed.
        model: the name of a rating model or retriever.
        settings: the settings that are fixed in every trial.
        events, retriever: as for `train`.
        event: the event kinds that are relevant to a ranking metric. By default every positive kind.
        space: overrides of the model's search space. By setting: a list of choices, a range such as
            `{"low": 1, "high": 50, "log": True}`, or None to keep the default.
        metric: any metric of `evaluate`. By default the model's early-stopping metric. With a ranking
            metric, the retriever's settings are searched too.
        trials: the total number of trials, including the defaults and those already in `out`.
        folds: the number of cross-validation folds.
        seed: the random seed of the splits, the sampler and training.
        workers: the maximum number of concurrent trials. By default as many as the cluster can run.
        trial_workers: if above 1, each trial and the final fit use this many Ray Train workers.
        gpu: whether to train on GPUs.
        gpu_share: the fraction of a GPU that each single-worker trial reserves.
        address: the Ray cluster to connect to.

    Returns:
        The trials, the selected `settings`, and their held-out metric beside that of the defaults.
    """
    fixed = {**(settings or {}), **({RETRIEVER: retriever} if retriever else {})}
    config = TrainConfig.from_settings(model, fixed, seed)
    for name, count in {"trials": trials, "workers": workers, "trial_workers": trial_workers}.items():
        if count is not None and count < 1:
            raise InputError(f"{name} must be at least 1, got {count}.")
    if not 0 < gpu_share <= 1:
        raise InputError(f"gpu_share must be in (0, 1], got {gpu_share}.")
    from tuning.search_space import SearchSpace

    reviews, kinds = to_reviews(reviews, events), normalize_kinds(event)
    outer, inner = make_nested_folds(make_folds(reviews, seed=seed, kinds=kinds), folds, seed)
    schema = outer.encoding.schema
    lead = config.adapt_to_data(bool(schema.scales)).primary
    metric = metric or lead.component_class.get_phase_metrics(lead.settings)[-1].replace("rank", "ndcg")
    if metric not in RANKING_METRICS and lead is config.retriever:
        raise InputError(
            f"{lead.component_class.name} predicts no ratings: "
            f"metric must be one of {format_names(RANKING_METRICS)}, "
            f"got {metric!r}."
        )
    protocol = RankingProtocol.from_schema(schema, 10 if metric in RANKING_METRICS else 0, None, None, kinds)
    search_space = SearchSpace(
        model, config.get_search_space(bool(schema.scales), protocol.k > 0), fixed, space
    )
    open_writable_store(f"{to_absolute_location(out)}/bundle")  # refuse read-only storage before the sweep
    trial_log = TrialLog(out, _compute_fingerprint(inner, config, search_space.ranges, metric, protocol))
    with open_ray_session(address, gpus=trial_workers * gpu):
        from tuning.search import Objective, run_search

        placement, resources, capacity = _plan_resources(trial_workers, gpu, gpu_share)
        objective = Objective(model, seed, fixed, metric, protocol, placement, resources, workers or capacity)
        if trial_log.trials:
            log.info("Resuming after %d finished trial(s)", len(trial_log.trials))
        else:
            start = time.perf_counter()
            scores = objective.score_in_parallel(inner, [(fold, {}) for fold in range(folds)])
            values = [fold_scores.values[metric] for fold_scores in scores]
            trial_log.add(Trial({}, {}, values, time.perf_counter() - start))
            log.info("Trial 1 of %d, the defaults: %s %.4f", trials, metric, np.mean(values))
        if len(trial_log.trials) < trials:
            run_search(objective, inner, search_space, trial_log, trials)
        complete = [trial for trial in trial_log.trials if len(trial.folds) == folds and not trial.error]
        best = min(complete, key=lambda trial: objective.sign * trial_log.estimate_metric(trial))
        baseline, tuned = objective.score_in_parallel(outer, [(0, {}), (0, best.settings)])
        sweep = Sweep(
            model=model,
            metric=metric,
            fixed=fixed,
            defaults=search_space.defaults,
            space=search_space.ranges,
            trial_log=trial_log,
            winner=best,
            held_out_defaults=baseline.values[metric],
            held_out_best=tuned.values[metric],
            held_out_rows=outer.select_test(0).num_rows,
            held_out_p=compute_p_value(metric, [tuned], [baseline]) if metric in tuned.terms else None,
        )
        write_tables([pa.table(sweep.table())], f"{to_absolute_location(out)}/trials.csv")
        write_files(
            out, {"best.yaml": sweep.to_yaml().encode(), "report.html": render_report(sweep).encode()}
        )
        log.info("Training on all rows with the selected settings")
        train(
            reviews,
            model,
            sweep.settings,
            seed=seed,
            workers=trial_workers if trial_workers > 1 else None,
            gpu=gpu,
            address=address,
            out=f"{to_absolute_location(out)}/bundle",
            progress=False,
        )
    return sweep


def _plan_resources(workers: int, gpu: bool, gpu_share: float) -> tuple[Placement, dict[str, float], int]:
    """Return where a trial trains, what its own process reserves, and how many trials can run at once.

    Optuna learns from finished trials, so no more are sampled ahead than can run.
    """
    import ray

    def count_slots(resources: Mapping[str, float]) -> int:
        totals = ray.cluster_resources()
        return min(int(totals.get(name, 0) / amount) for name, amount in resources.items() if amount)

    if workers > 1:  # a trial that reserved a core could keep its own workers from starting
        placement = WorkerResources.from_request(workers, gpu)
        return placement, {"CPU": 0, "GPU": 0}, max(1, count_slots(placement.per_worker) // workers)
    check_resources(resources := {"CPU": 1, "GPU": gpu_share * gpu})
    return select_device(int(gpu)), resources, max(2, count_slots(resources))


def _compute_fingerprint(folds: Folds, *options: object) -> str:
    import pandas as pd

    digest = hashlib.sha256(repr((len(folds.names), *options)).encode())
    tables = folds.table.drop_columns("order"), folds.encoding.catalogue, folds.encoding.user_table
    for table in filter(len, tables):
        digest.update(pd.util.hash_pandas_object(table.to_pandas()).to_numpy().tobytes())
    return digest.hexdigest()[:20]
