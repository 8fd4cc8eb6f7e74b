"""The conclusion of an evaluation, as sentences."""

from engine.evaluation.comparison import Comparison, format_p_value

_TASKS = {"rmse": "Rating prediction", "ndcg": "Ranking"}


def summarize_evaluation(evaluation: Comparison) -> list[str]:
    """Return a sentence on each task that `evaluation` scored, then any on columns that leak the labels."""
    metrics = [metric for metric in _TASKS if metric in evaluation.rankings]
    sentences = [f"{_TASKS[metric]}: {_describe_best(evaluation, metric)}" for metric in metrics]
    sentences = sentences or ["No rating or ranking metric is defined on these test rows."]
    return sentences + _describe_derived_columns(evaluation)


def _describe_best(evaluation: Comparison, metric: str) -> str:
    ranking, p_values = evaluation.rankings[metric], evaluation.leaders[metric]
    best, *others = ranking["models"]
    means = {model: f"{result['mean']:.4f}" for model, result in evaluation.select_metric(metric).items()}
    if not others:
        return f"only {best} was scored, with {metric} {means[best]}."
    if not (tied := [model for model in others if model in p_values]):
        runner_up = f"{means[others[0]]} for {others[0]} ({format_p_value(ranking['p'])})"
        return f"{best} is best, with {metric} {means[best]} against {runner_up}."
    names = f"{', '.join([best, *tied[:-1]])} and {tied[-1]}"
    figures = " and ".join(f"{means[model]} ({format_p_value(p_values[model])})" for model in tied)
    return f"{names} do not differ significantly, with {metric} {means[best]} against {figures}."


def _describe_derived_columns(evaluation: Comparison) -> list[str]:
    fold_count = len(evaluation.about["folds"])
    excluded, sentences = [], []
    for column in evaluation.derived_columns:
        label = f"{column['role']} column {column['name']!r}"
        if missed_count := fold_count - column["fold_count"]:
            sentences.append(
                f"The {label} looks computed from the interactions, but {missed_count} of {fold_count} "
                "folds did not detect that and trained on it. Target leakage may inflate the metrics."
            )
        else:
            excluded.append(label)
    if excluded:
        sentences.append(f"Computed from the interactions, so excluded from training: {', '.join(excluded)}.")
    return sentences
