"""`evaluate`: train and score every model on every fold, in parallel on Ray."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import orjson
import pyarrow as pa

from engine.core.arrays import Array
from engine.core.errors import InputError, format_names
from engine.core.storage import Location, write_files
from engine.data.options import ReadOptionArguments
from engine.data.read import Reviews, to_reviews
from engine.data.readers.sources import Source, open_partitions
from engine.evaluation.comparison import Comparison
from engine.evaluation.dates import format_date_range
from engine.evaluation.relevance import RankingProtocol, normalize_kinds
from engine.evaluation.report import render_report
from engine.evaluation.scoring import Scores, score_model
from engine.evaluation.splits import Folds, make_folds
from engine.evaluation.unseen_rows import read_unseen_rows
from engine.inference.recommender import Recommender
from engine.models.registry import DEFAULT_MODEL
from engine.retrieval.registry import DEFAULT_RETRIEVER
from engine.workflows.cluster import check_resources, open_ray_session, run_tasks, select_device
from engine.workflows.config import TrainConfig
from engine.workflows.fold_training import score_fold

log = logging.getLogger("multicrit")


class Evaluation(Comparison):
    """The result of `evaluate`. See `Comparison` for its attributes."""

    def save(self, directory: Location) -> None:
        """Write results.json and report.html into `directory`."""
        results = orjson.dumps(vars(self), option=orjson.OPT_INDENT_2)
        write_files(directory, {"results.json": results, "report.html": render_report(self).encode()})


def evaluate(
    reviews: Reviews | Source = None,
    models: str | Sequence[str] | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    bundles: Location | Sequence[Location] = (),
    events: Source = None,
    items: Source = None,
    users: Source = None,
    event: str | Sequence[str] = (),
    folds: int = 5,
    fold_col: str | None = None,
    split: str = "random",
    test_share: float = 0.2,
    k: int = 10,
    liked: float | None = None,
    loved: float | None = None,
    reference: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    gpu: bool = False,
    address: str | None = None,
    out: Location | None = None,
    **options: Unpack[ReadOptionArguments],
) -> Evaluation:
    """Compare models on the same splits, or saved versions on new rows.

    Args:
        reviews: the result of `read_reviews`, or any source that it accepts.
        models: the names of rating models, retrievers or variants. By default `hybrid`, `bias` and `popular`.
        settings: by name in `models`. An entry with a `model` key defines a variant of that model.
        bundles: `BUNDLE` or `BUNDLE@VERSION` for each saved version to score instead of `models`. Nothing is
            trained, and the test rows are those that no version was trained on.
        events, items, users: the event, item and user tables, as for `read_reviews`.
        event: the event kinds that are relevant, which may include `review`. By default every positive kind.
        folds: the number of folds of the `random`, `users` and `items` splits.
        fold_col: a column of fold names, or of `train` and `test`, to use instead of `split`.
        split: `random`, `users` or `items` for cross-validation over user-item pairs, users or items; `time`
            to test on the latest rows; `last` to test on each user's last interaction.
        test_share: the fraction of the rows that the `time` split tests on.
        k: the cutoff of the ranking metrics. 0 skips them.
        liked, loved: the minimum overall rating of a relevant review, and the minimum for `ndcg_loved`.
            By default the midpoint of the scale, and the start of its top eighth.
        reference: the model that the others are tested against. By default the first.
        seed: the random seed of the split and of training.
        workers: the maximum number of concurrent fits. With 1 and no `address`, they run in this process.
        gpu: whether each fit uses a GPU.
        address: the Ray cluster to connect to.
        out: a directory for results.json and report.html.
        **options: the reader's options, if `reviews` is not the result of `read_reviews`.

    Returns:
        Every metric of every model, with significance tests. `table()` gives the means as a DataFrame.
    """
    if k < 0:
        raise InputError(f"k must be at least 0, got {k}.")
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}.")
    kinds = normalize_kinds(event)
    build_protocol = partial(RankingProtocol.from_schema, k=k, liked=liked, loved=loved, kinds=kinds)
    side_tables = {name: table for name, table in (("items", items), ("users", users)) if table is not None}
    read_options: dict[str, Any] = {**side_tables, **options}
    if bundles:
        unused = {"models": models, "settings": settings, "fold_col": fold_col, "split": split != "random"}
        if conflicts := [name for name, value in unused.items() if value]:
            raise InputError(
                f"bundles are scored without training, so {format_names(conflicts)} cannot be given."
            )
        if isinstance(reviews, Reviews):
            raise InputError("With bundles, reviews must be a file or table, not the result of read_reviews.")
        locations = [bundles] if isinstance(bundles, str | os.PathLike) else bundles
        versions = {os.fspath(location): Recommender.load(location) for location in locations}
        if reference and reference not in versions:
            raise InputError(f"reference {reference!r} is not among the bundles, {format_names(versions)}.")
        test = read_unseen_rows(reviews, events, [model.bundle for model in versions.values()], read_options)
        protocol = build_protocol(test.schema)
        partitions = open_partitions([source for source in (reviews, events) if source is not None])
        about = _describe_rows([partition.name for partition in partitions], test.table, slice(None)) | {
            "split": "rows that no version was trained on",
            "folds": ["new"],
            "criteria": test.criteria,
            "versions": {name: model.bundle.version for name, model in versions.items()},
        }
        scores = {name: [score_model(model, test, protocol)] for name, model in versions.items()}
    else:
        reviews = to_reviews(reviews, events, **read_options)
        if models is None:
            models = (DEFAULT_MODEL, "bias", "popular")
            models = models if reviews.layout.overall else (DEFAULT_RETRIEVER, "popular")
        configs = _build_configs(models, settings or {}, reference, seed)
        data = make_folds(reviews, split, folds, fold_col, test_share, seed, kinds)
        if out is not None:
            write_files(out, {})  # fail before training if the directory is not writable
        protocol = build_protocol(data.encoding.schema)
        about = _describe_rows(reviews.partition_names, data.table, data.fold >= 0) | {
            "split": data.method,
            "folds": data.names,
            "criteria": data.encoding.schema.criteria,
            "seed": seed,
            "settings": {name: configs[name].primary.settings.model_dump(mode="json") for name in configs},
        }
        scores = _cross_validate(data, configs, protocol, workers, gpu, address)
    evaluation = Evaluation.from_scores(about | vars(protocol), scores, reference or next(iter(scores)))
    if out is not None:
        evaluation.save(out)
    return evaluation


def _build_configs(
    models: str | Sequence[str], settings: Mapping[str, Mapping[str, Any]], reference: str | None, seed: int
) -> dict[str, TrainConfig]:
    names = [models] if isinstance(models, str) else list(models)
    if not names:
        raise InputError("models must name at least one model, got none.")
    if unknown := [name for name in settings if name not in names]:
        raise InputError(
            f"settings has {format_names(unknown)}, which is not among the models, {format_names(names)}."
        )
    if reference and reference not in names:
        raise InputError(f"reference {reference!r} is not among the models, {format_names(names)}.")
    configs = {}
    for name in names:
        model_settings = dict(settings.get(name, {}))
        configs[name] = TrainConfig.from_settings(model_settings.pop("model", name), model_settings, seed)
    return configs


def _describe_rows(paths: Sequence[str], table: pa.Table, test_rows: Array | slice) -> dict[str, Any]:
    test_times = table["time"].to_numpy()[test_rows]
    return {
        "source": format_names((path.rpartition("/")[2] for path in paths), 3),
        "reviews": table["kind"].null_count,
        "events": len(table["kind"].drop_null()),
        "test_rows": len(test_times),
        "test_dates": format_date_range(test_times),
    }


def _cross_validate(
    folds: Folds,
    configs: Mapping[str, TrainConfig],
    protocol: RankingProtocol,
    workers: int | None,
    gpu: bool,
    address: str | None,
) -> dict[str, list[Scores]]:
    """Return each model's scores on each fold."""
    tasks = [(name, fold) for name in configs for fold in range(len(folds.names))]
    arguments = [(fold, configs[name], protocol) for name, fold in tasks]

    def run_fits() -> Iterator[tuple[int, Scores]]:
        if (workers == 1 or len(tasks) == 1) and not (gpu or address):
            yield from enumerate(score_fold(folds, *call) for call in arguments)
            return
        with open_ray_session(address, gpus=int(gpu)):
            import ray

            check_resources(resources := {"CPU": 1, "GPU": int(gpu)})
            folds_ref, device = ray.put(folds), select_device(int(gpu))
            calls = [(folds_ref, *call, device) for call in arguments]
            yield from run_tasks(score_fold, calls, resources, workers or len(tasks))

    completed = {}
    for task_index, scores in run_fits():
        name, fold = tasks[task_index]
        completed[name, fold] = scores
        log.info("%d of %d: %s, fold %s", len(completed), len(tasks), name, folds.names[fold])
    return {name: [completed[name, fold] for fold in range(len(folds.names))] for name in configs}
