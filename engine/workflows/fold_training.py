"""Training one model on one fold, and scoring it on that fold's test rows."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from engine.core.errors import InputError
from engine.evaluation.relevance import RankingProtocol
from engine.evaluation.scoring import Scores, TestSet, score_model
from engine.evaluation.splits import Folds
from engine.inference.recommender import Recommender
from engine.training.progress import ignore
from engine.workflows.assemble import assemble_bundle
from engine.workflows.config import ComponentConfig, TrainConfig
from engine.workflows.resources import WorkerResources
from engine.workflows.train import train_in_process

Placement = str | WorkerResources  # a device of this process, or Ray Train workers

_WARM_UP_ROWS, _WARM_UP_EPOCHS = 10_000, 2
_warmed_up: set[tuple[type, type, str]] = set()  # (model class, retriever class, device)


def fit_fold(folds: Folds, fold: int, config: TrainConfig, placement: Placement = "cpu") -> Recommender:
    """Return `config` trained at `placement` on the training rows of index `fold` of `folds`."""
    rows = folds.select_train(fold)
    with _suppress_warnings():
        if isinstance(placement, WorkerResources):
            from engine.workflows.distributed import train_on_ray

            trained = train_on_ray(config, folds.reviews, placement, ignore, rows)
        else:
            trained = train_in_process(config, folds.reviews, [rows], device=placement)
    return Recommender(assemble_bundle(config, *trained))


def score_fold(
    folds: Folds,
    fold: int,
    config: TrainConfig,
    protocol: RankingProtocol,
    placement: Placement = "cpu",
    warm_up: bool = True,
) -> Scores:
    """Train on one fold, and return the scores on its test rows.

    Args:
        folds, fold, config, placement: as for `fit_fold`.
        protocol: the cutoff and the definition of relevance.
        warm_up: whether to keep imports, JIT compilation and CUDA start-up out of `fit_seconds`.
    """
    config = config if protocol.k else config.use_cheapest_retriever()
    if warm_up and isinstance(placement, str):
        _warm_up_process(folds, fold, config, placement)
    start = time.perf_counter()
    model = fit_fold(folds, fold, config, placement)
    fit_seconds = time.perf_counter() - start
    schema = folds.encoding.schema
    test = TestSet(folds.select_test(fold), folds.reviews.layout.criteria, schema, folds.encoding.users)
    scores = score_model(model, test, protocol)
    scores.values["fit_seconds"] = fit_seconds
    for columns, is_excluded in (
        (schema.derived_columns, False),
        (model.bundle.schema.derived_columns, True),
    ):
        scores.derived_columns |= {(column.role, column.name): is_excluded for column in columns}
    return scores


def _warm_up_process(folds: Folds, fold: int, config: TrainConfig, device: str) -> None:
    """Train briefly on a sample of the fold's users, once in each process for each pair of classes."""
    if (key := (config.model.component_class, config.retriever.component_class, device)) in _warmed_up:
        return
    rows = folds.select_train(fold)
    stride = 1 + len(rows) // _WARM_UP_ROWS
    sample = rows.filter(folds.encoding.users.encode(rows["user"]) % stride == 0)
    config = replace(config, model=_limit_epochs(config.model), retriever=_limit_epochs(config.retriever))
    with _suppress_warnings(), suppress(InputError):  # validation may reject a sample but not the whole fold
        assemble_bundle(config, *train_in_process(config, folds.reviews, [sample], device=device))
        _warmed_up.add(key)


def _limit_epochs(component: ComponentConfig[Any]) -> ComponentConfig[Any]:
    epochs = min(component.settings.epochs, _WARM_UP_EPOCHS)
    return replace(component, settings=component.settings.model_copy(update={"epochs": epochs}))


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Warnings about the data were logged once, when the folds were made."""
    log = logging.getLogger("multicrit")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
