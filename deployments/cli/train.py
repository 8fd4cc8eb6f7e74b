"""The train command."""

from typing import Annotated, Any

from typer import Option

from deployments.cli.options import (
    Address,
    Config,
    Force,
    Gpu,
    Hold,
    RetrieverName,
    ReviewsPath,
    Seed,
    Sets,
    Text,
    add_read_options,
    load_settings,
)


@add_read_options
def train(
    read: dict[str, Any],
    reviews: ReviewsPath = None,
    *,
    out: Annotated[str, Option(metavar="BUNDLE", help="The directory or URL to save the model in.")],
    model: Annotated[Text, Option(metavar="NAME", help="A model other than the default.")] = None,
    retriever: RetrieverName = None,
    config: Config = None,
    sets: Sets = None,
    hold: Hold = False,
    force: Force = False,
    seed: Seed = 0,
    workers: Annotated[int | None, Option(help="Train on this many Ray workers.")] = None,
    gpu: Gpu = False,
    address: Address = None,
    checkpoints: Annotated[Text, Option(metavar="DIRECTORY", help="By default, BUNDLE/checkpoints.")] = None,
    checkpoint_seconds: Annotated[float, Option(help="The minimum time between checkpoints.")] = 30,
) -> None:
    """Train a model on reviews, events or both, and save it as a bundle."""
    from engine import read_reviews
    from engine.bundle.saving import get_default_checkpoint_directory
    from engine.models.registry import DEFAULT_MODEL
    from engine.workflows import train

    train.train(
        read_reviews(reviews, **read),
        model or DEFAULT_MODEL,
        load_settings(config, sets),
        retriever=retriever,
        seed=seed,
        workers=workers,
        gpu=gpu,
        address=address,
        out=out,
        hold=hold,
        force=force,
        checkpoints=checkpoints or get_default_checkpoint_directory(out),
        checkpoint_seconds=checkpoint_seconds,
    )
