"""The evaluate command."""

import logging
from typing import Annotated, Any

from typer import Option

from deployments.cli.options import (
    Address,
    Gpu,
    Kinds,
    ReviewsPath,
    Seed,
    Text,
    Texts,
    add_read_options,
    load_settings,
    split_values,
)
from engine.core.errors import InputError

log = logging.getLogger("multicrit")


@add_read_options
def evaluate(
    read: dict[str, Any],
    reviews: ReviewsPath = None,
    model: Annotated[Texts, Option(metavar="A,B", help="By default hybrid, bias and popular.")] = None,
    bundle: Annotated[
        Texts, Option(metavar="BUNDLE[@VERSION]", help="Score saved versions, not models.")
    ] = None,
    folds: Annotated[int, Option(help="The number of folds.")] = 5,
    fold_col: Annotated[
        Text,
        Option("--fold-col", "--split-col", metavar="NAME", help="A column of folds, or of train and test."),
    ] = None,
    split: Annotated[
        str, Option(metavar="random|time|last|users|items", help="What is held out.")
    ] = "random",
    test_share: Annotated[
        float, Option(help="The fraction of the latest rows that --split time tests.")
    ] = 0.2,
    k: Annotated[int, Option("-k", help="Recommendations per user; 0 to skip ranking metrics.")] = 10,
    event: Kinds = None,
    liked: Annotated[float | None, Option(help="The minimum rating of a relevant item.")] = None,
    loved: Annotated[float | None, Option(help="The minimum rating that counts for ndcg_loved.")] = None,
    reference: Annotated[
        Text, Option(metavar="NAME", help="The baseline of significance tests; by default the first.")
    ] = None,
    out: Annotated[Text, Option(metavar="DIRECTORY", help="Write results.json and report.html here.")] = None,
    config: Annotated[Text, Option(metavar="FILE", help="Settings by model, as YAML or JSON.")] = None,
    sets: Annotated[Texts, Option("--set", metavar="MODEL.KEY=VALUE", help="One model's setting.")] = None,
    seed: Seed = 0,
    workers: Annotated[int | None, Option(help="Maximum concurrent fits; 1 runs them without Ray.")] = None,
    gpu: Gpu = False,
    address: Address = None,
) -> None:
    """Compare models on the same splits, or saved versions on new rows."""
    from deployments.cli.display import print_table
    from engine.evaluation.conclusion import summarize_evaluation
    from engine.evaluation.report import EXPOSURE_METRICS, HEADLINE_METRICS
    from engine.workflows import evaluate

    result = evaluate.evaluate(
        reviews,
        split_values(model) or None,
        _group_settings_by_model(load_settings(config, sets), split_values(model)),
        bundles=bundle or (),
        event=split_values(event),
        folds=folds,
        fold_col=fold_col,
        split=split,
        test_share=test_share,
        k=k,
        liked=liked,
        loved=loved,
        reference=reference,
        seed=seed,
        workers=workers,
        gpu=gpu,
        address=address,
        out=out,
        **read,
    )
    print_table(
        result.format_means([*HEADLINE_METRICS, *EXPOSURE_METRICS]), f"Split: {result.about['split']}"
    )
    if len(versus := result.format_significance(HEADLINE_METRICS)) > 1:
        print_table(versus, f"Folds won against {result.reference}")
    print(*summarize_evaluation(result), sep="\n")
    log.info(
        f"Every metric is in {out}/report.html" if out else "--out DIRECTORY writes every metric, with plots."
    )


def _group_settings_by_model(flat_settings: dict[str, Any], names: list[str]) -> dict[str, dict[str, Any]]:
    """Each key is a model's name, MODEL.SETTING or, where there is only one model, its setting."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in flat_settings.items():
        model_name = next((name for name in names if key.startswith(f"{name}.")), None)
        if isinstance(value, dict):
            settings.setdefault(key, {}).update(value)
        elif len(names) == 1 and not model_name and ("." not in key or key.startswith("retriever.")):
            settings.setdefault(names[0], {})[key] = value
        elif "." in key:
            model_name = model_name or key.partition(".")[0]
            settings.setdefault(model_name, {})[key.removeprefix(f"{model_name}.")] = value
        else:
            raise InputError(f"Say which model {key!r} is for, as in {(names or ['hybrid'])[0]}.{key}.")
    return settings
