"""Search spaces. A setting has a list of choices, or a range such as {low: 1, high: 50, log: true}."""

from collections.abc import Collection, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from engine.core.errors import InputError, format_names
from engine.workflows.config import RETRIEVER, TrainConfig


class SearchSpace:
    """The `base` space of `model`, without the `fixed` settings, after `overrides` (where None removes one).

    Attributes:
        ranges, distributions: by searched setting, its choices or range, and its Optuna distribution.
        defaults: the default of every setting that is not fixed.
    """

    def __init__(
        self,
        model: str,
        base: Mapping[str, Any],
        fixed: Mapping[str, Any],
        overrides: Mapping[str, Any] | None,
    ) -> None:
        overrides = overrides or {}
        if conflicts := [name for name in fixed if overrides.get(name) is not None]:
            raise InputError(f"{format_names(conflicts)} is both fixed and in the search space.")
        merged = {**base, **dict.fromkeys(fixed), **overrides}
        config = TrainConfig.from_settings(model, fixed)
        self.ranges = {name: spec for name, spec in merged.items() if spec is not None}
        if not self.ranges:
            raise InputError(f"The search space of {model} is empty. Give a range or choices with --space.")
        self.distributions: dict[str, BaseDistribution] = {}
        for name, spec in self.ranges.items():
            try:
                self.distributions[name] = distribution = _build_distribution(spec, config.get_field(name))
            except TypeError, ValueError, KeyError:
                raise InputError(
                    f"The space of {name!r} must be a list of choices, or a range with low below high "
                    f"(and above 0 for log: true), got {spec!r}."
                ) from None
            for value in spec if isinstance(spec, list) else (distribution.low, distribution.high):
                TrainConfig.from_settings(
                    model, {**fixed, name: value}
                )  # raises if the model rejects the value
        self.defaults = _collect_defaults(config, fixed, self.ranges)

    def decode_point(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings at Optuna's `point`. That holds a choice as an index, as it may be a list."""
        return {
            name: spec[point[name]] if isinstance(spec, list) else point[name]
            for name, spec in self.ranges.items()
        }


def _collect_defaults(
    config: TrainConfig, fixed: Collection[str], searched: Collection[str]
) -> dict[str, Any]:
    """Return the value of every setting that is not fixed, named as `train` takes it."""
    values = config.primary.settings.model_dump(mode="json")
    prefixed = {RETRIEVER: config.retriever.component_class.name} | {
        f"{RETRIEVER}.{name}": value
        for name, value in config.retriever.settings.model_dump(mode="json").items()
    }
    if config.primary is config.retriever:  # the prefix is optional then, so keep the user's spelling
        prefixed = {name: value for name, value in prefixed.items() if name in (*fixed, *searched)}
        values = {
            name: value
            for name, value in values.items()
            if f"{RETRIEVER}.{name}" not in prefixed or name in searched
        }
    return {name: value for name, value in (values | prefixed).items() if name not in fixed}


def _build_distribution(spec: Any, field: Any) -> Any:
    if isinstance(spec, list):
        return CategoricalDistribution(range(len(spec)))
    if unknown_keys := set(spec) - {"low", "high", "log"}:
        raise KeyError(unknown_keys)
    low, high, log = float(spec["low"]), float(spec["high"]), bool(spec.get("log"))
    is_integer = field is not None and field.annotation in (int, int | None)
    return IntDistribution(int(low), int(high), log) if is_integer else FloatDistribution(low, high, log)
