"""Rating models or retrievers by name: the built-in ones, and those that installed packages add."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from engine.core.errors import InputError, format_names
from engine.training.base import Trainable


class Registry[T: Trainable](Mapping[str, type[T]]):
    """Classes by name. A bundle stores only a name, so it cannot choose what code is imported."""

    def __init__(self, role: str, base: type[T], built_in: Iterable[type[T]]) -> None:
        """Packages add to the entry point group `multicrit.ROLEs`."""
        self._role, self._base = role, base
        self._classes = {component_class.name: component_class for component_class in built_in}

    def __getitem__(self, name: str) -> type[T]:
        if name not in self._classes:
            self._classes[name] = self._load(self._entry_points[name])
        return self._classes[name]

    def __contains__(self, name: object) -> bool:
        return name in self._classes or name in self._entry_points

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes | self._entry_points)

    def __len__(self) -> int:
        return len(self._classes | self._entry_points)

    def require(self, name: str) -> type[T]:
        """Return the class called `name`, or raise an `InputError` that lists the choices."""
        if name not in self:
            raise InputError(
                f"There is no {self._role} {format_names([name])}. "
                f"The {self._role}s are {format_names(self)}. "
                "If it comes from another package, install that."
            )
        return self[name]

    @cached_property
    def _entry_points(self) -> dict[str, Any]:
        from importlib.metadata import entry_points

        return {
            entry_point.name: entry_point for entry_point in entry_points(group=f"multicrit.{self._role}s")
        }

    def _load(self, entry_point: Any) -> type[T]:
        description = f"The entry point {entry_point.name!r} ({entry_point.value})"
        try:
            component_class = entry_point.load()
        except (ImportError, AttributeError) as error:
            raise InputError(f"{description} cannot be loaded: {error}.") from None
        if not (
            isinstance(component_class, type)
            and issubclass(component_class, self._base)
            and getattr(component_class, "name", "") == entry_point.name
        ):
            raise InputError(f"{description} must be a subclass of {self._base.__name__} with that `name`.")
        return component_class
