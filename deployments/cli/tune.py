"""The tune command."""

from typing import Annotated, Any

from typer import Option

from deployments.cli.options import (
    Address,
    Config,
    Gpu,
    Kinds,
    RetrieverName,
    ReviewsPath,
    Seed,
    Sets,
    Text,
    add_read_options,
    load_settings,
    read_mapping,
    split_values,
)


@add_read_options
def tune(
    read: dict[str, Any],
    reviews: ReviewsPath = None,
    *,
    out: Annotated[
        str, Option(metavar="DIRECTORY", help="For the trials, the report, best.yaml and the bundle.")
    ],
    model: Annotated[Text, Option(metavar="NAME", help="A model other than the default.")] = None,
    retriever: RetrieverName = None,
    trials: Annotated[int, Option(help="The total, including finished trials in --out.")] = 20,
    folds: Annotated[int, Option(help="Cross-validation folds per trial.")] = 5,
    metric: Annotated[
        Text, Option(metavar="NAME", help="A metric of evaluate, such as rmse or ndcg.")
    ] = None,
    event: Kinds = None,
    space: Annotated[Text, Option(metavar="FILE", help="Overrides of the search space.")] = None,
    config: Config = None,
    sets: Sets = None,
    seed: Seed = 0,
    workers: Annotated[int | None, Option(help="Maximum concurrent trials.")] = None,
    trial_workers: Annotated[int, Option(help="Ray Train workers for each trial, on large data.")] = 1,
    gpu: Gpu = False,
    gpu_share: Annotated[float, Option(help="The fraction of a GPU per trial.")] = 0.25,
    address: Address = None,
) -> None:
    """Search a model's settings with Ray Tune, and train it with the best."""
    import tuning
    from engine import read_reviews
    from engine.models.registry import DEFAULT_MODEL

    sweep = tuning.tune(
        read_reviews(reviews, **read),
        out,
        model or DEFAULT_MODEL,
        load_settings(config, sets),
        space=read_mapping(space) if space else None,
        retriever=retriever,
        metric=metric,
        event=split_values(event),
        trials=trials,
        folds=folds,
        seed=seed,
        workers=workers,
        trial_workers=trial_workers,
        gpu=gpu,
        gpu_share=gpu_share,
        address=address,
    )
    print(f"{sweep}\nSettings: {out}/best.yaml   Report: {out}/report.html   Bundle: {out}/bundle")
