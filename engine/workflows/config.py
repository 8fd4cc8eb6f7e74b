"""What to train, from the names and settings that a user gives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from engine.core.arrays import Arrays
from engine.core.errors import InputError, format_names, format_validation_error
from engine.data.statistics import DatasetStatistics
from engine.models.base import Model, NoRatings
from engine.models.registry import DEFAULT_MODEL, MODELS
from engine.retrieval.base import Retriever
from engine.retrieval.popular import Popular
from engine.retrieval.registry import DEFAULT_RETRIEVER, RETRIEVERS
from engine.training.base import Settings, Trainable

RETRIEVER = "retriever"  # among a model's settings: the retriever's name, and the prefix of its settings
_RETRIEVER_PREFIX = RETRIEVER + "."


@dataclass(frozen=True)
class ComponentConfig[T: Trainable]:
    """A rating model's or retriever's class, with checked settings."""

    component_class: type[T]
    settings: Settings

    @classmethod
    def from_settings(cls, component_class: type[T], settings: Mapping[str, Any]) -> "ComponentConfig[T]":
        """Return the configuration of `component_class` with `settings`, or raise `InputError`."""
        try:
            return cls(component_class, component_class.Settings.model_validate(settings))
        except ValidationError as error:
            names = ", ".join(component_class.Settings.model_fields)
            raise InputError(
                f"Bad setting for {component_class.name}. {format_validation_error(error)}. "
                f"Its settings are {names}."
            ) from None

    def build(self, shape: DatasetStatistics, arrays: Arrays) -> T:
        """Return the model with the data statistics `shape` and the stored `arrays`."""
        return self.component_class.from_arrays(self.settings, shape, arrays)


NO_MODEL: ComponentConfig[Model] = ComponentConfig(NoRatings, Settings())


@dataclass(frozen=True)
class TrainConfig:
    """The rating model and retriever of one training run."""

    model: ComponentConfig[Model]  # `NO_MODEL` for a retriever alone
    retriever: ComponentConfig[Retriever]
    seed: int = 0
    checkpoints: str | None = None
    checkpoint_seconds: float = 30

    @classmethod
    def from_settings(
        cls, name: str = DEFAULT_MODEL, settings: Mapping[str, Any] | None = None, seed: int = 0
    ) -> "TrainConfig":
        """Validate what a user asks to train.

        Args:
            name: of a rating model, or of a retriever to train alone.
            settings: its settings; `retriever`, the name of a model's retriever; and `retriever.SETTING`.
            seed: of all random streams.

        Returns:
            The configuration.
        """
        if not 0 <= seed < 2**32:
            raise InputError(f"seed must be in [0, {2**32 - 1}], got {seed}.")
        model_settings = dict(settings or {})
        retriever = str(model_settings.pop(RETRIEVER, None) or "")
        retriever_settings = {
            key.removeprefix(_RETRIEVER_PREFIX): model_settings.pop(key)
            for key in list(model_settings)
            if str(key).startswith(_RETRIEVER_PREFIX)
        }
        if name in RETRIEVERS:
            if retriever not in ("", name):
                raise InputError(
                    f"{name} is a retriever itself, so it cannot have the retriever {retriever!r}."
                )
            return cls(
                NO_MODEL,
                ComponentConfig.from_settings(RETRIEVERS[name], model_settings | retriever_settings),
                seed,
            )
        if name not in MODELS:
            raise InputError(
                f"There is no model {format_names([name])}. "
                f"The models are {format_names([*MODELS, *RETRIEVERS])}."
            )
        retriever_class = RETRIEVERS.require(retriever or DEFAULT_RETRIEVER)
        return cls(
            ComponentConfig.from_settings(MODELS[name], model_settings),
            ComponentConfig.from_settings(retriever_class, retriever_settings),
            seed,
        )

    @property
    def primary(self) -> ComponentConfig[Any]:
        """The rating model, or without one the retriever. It gives a bundle its name."""
        return self.retriever if self.model.component_class is NoRatings else self.model

    @property
    def uses_features(self) -> bool:
        return self.model.component_class.uses_features or self.retriever.component_class.uses_features

    def get_field(self, setting: str) -> FieldInfo | None:
        """Return the declaration of `setting`, named as `from_settings` takes it; None if unknown."""
        component = self.retriever if setting.startswith(_RETRIEVER_PREFIX) else self.primary
        return component.component_class.Settings.model_fields.get(setting.removeprefix(_RETRIEVER_PREFIX))

    def get_search_space(self, ratings: bool, lists: bool) -> dict[str, Any]:
        """Return the ranges of the settings that affect `ratings`, `lists` or both, by setting."""
        if self.primary is self.retriever:
            return dict(self.retriever.component_class.search_space)
        retriever_space = {
            _RETRIEVER_PREFIX + name: spec
            for name, spec in self.retriever.component_class.search_space.items()
        }
        return {
            **(self.model.component_class.search_space if ratings else {}),
            **(retriever_space if lists else {}),
        }

    def adapt_to_data(self, has_ratings: bool) -> "TrainConfig":
        """Return this configuration, without its rating model unless the data `has_ratings`."""
        return self if has_ratings else replace(self, model=NO_MODEL)

    def use_cheapest_retriever(self) -> "TrainConfig":
        """Return this configuration with the `popular` retriever, for a model that only predicts ratings."""
        return replace(self, retriever=ComponentConfig.from_settings(Popular, {}))
