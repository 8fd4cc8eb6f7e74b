"""Typed model parameters, and their mapping to the flat dictionary of arrays that a bundle stores.

A subclass of `Parameters` is a frozen dataclass whose fields are declared with `stored_array`,
`stored_group`, `stored_sequence` and `stored_mapping`. Those declarations are the only code that knows a
stored key.

A key that starts with `user.` names an array with one row per user, and one that starts with `item.` an array
with one row per item. A new user or item gets a row of zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, Self

USER_PREFIX = "user."
ITEM_PREFIX = "item."


class _FieldStorage(Protocol):
    def load(self, arrays: Mapping[str, Any]) -> Any: ...
    def dump(self, value: Any) -> dict[str, Any]: ...
    def replace(self, value: Any, arrays: Mapping[str, Any]) -> Any: ...


@dataclass(frozen=True)
class Parameters:
    """The arrays of a rating model or retriever. They are NumPy arrays, or torch tensors in SGD training."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Build the parameters, without copying any array.

        Args:
            arrays: by stored key. Keys that no field declares are ignored.

        Returns:
            The parameters.

        Raises:
            KeyError: a required array is missing.
        """
        return cls(**{spec.name: spec.metadata["storage"].load(arrays) for spec in fields(cls)})

    def to_arrays(self) -> dict[str, Any]:
        """Return the arrays by stored key, without copying them. Fields that are None are omitted."""
        arrays: dict[str, Any] = {}
        for spec in fields(self):
            if (value := getattr(self, spec.name)) is not None:
                arrays |= spec.metadata["storage"].dump(value)
        return arrays

    def replace_arrays(self, arrays: Mapping[str, Any]) -> Self:
        """Return a copy with `arrays`, by stored key, in it. Unaffected groups are shared, not rebuilt."""
        return type(self)(
            **{
                spec.name: spec.metadata["storage"].replace(getattr(self, spec.name), arrays)
                for spec in fields(self)
            }
        )


def stored_array(key: str, *, optional: bool = False) -> Any:
    """Declare a field that holds one array.

    Args:
        key: its stored key.
        optional: whether the field may be None, which is then its default.

    Returns:
        A dataclass field.
    """
    return _create_field(_ArrayStorage(key, optional), optional)


def stored_group(group_type: type[Parameters], template: str = "{}", *, optional: bool = False) -> Any:
    """Declare a field that holds nested `Parameters`.

    Args:
        group_type: their class.
        template: turns each of their keys into a stored key, as in `head.{}`.
        optional: whether the field is None, by default and when one of the group's arrays is not stored.

    Returns:
        A dataclass field.
    """
    return _create_field(_GroupStorage(group_type, _MappingStorage(template), optional), optional)


def stored_sequence(group_type: type[Parameters], template: str) -> Any:
    """Declare a field that holds a tuple of nested `Parameters`, such as the layers of a network.

    Args:
        group_type: their class.
        template: turns `INDEX.KEY` into a stored key, so that `pair.{}` gives `pair.0.weight`.

    Returns:
        A dataclass field.
    """
    return _create_field(_SequenceStorage(group_type, _MappingStorage(template)), optional=False)


def stored_mapping(template: str) -> Any:
    """Declare a field that holds a dictionary of arrays, whose names depend on the training data.

    Args:
        template: turns each name into a stored key, as in `blend.{}`.

    Returns:
        A dataclass field.
    """
    return _create_field(_MappingStorage(template), optional=False)


def _create_field(storage: _FieldStorage, optional: bool) -> Any:
    metadata = {"storage": storage}
    return field(default=None, kw_only=True, metadata=metadata) if optional else field(metadata=metadata)


@dataclass(frozen=True)
class _ArrayStorage:
    key: str
    optional: bool

    def load(self, arrays: Mapping[str, Any]) -> Any:
        return arrays.get(self.key) if self.optional else arrays[self.key]

    def dump(self, value: Any) -> dict[str, Any]:
        return {self.key: value}

    def replace(self, value: Any, arrays: Mapping[str, Any]) -> Any:
        return arrays.get(self.key, value)


@dataclass(frozen=True)
class _MappingStorage:
    template: str

    def load(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        prefix, suffix = self.template.split("{}")
        return {
            key.removeprefix(prefix).removesuffix(suffix): array
            for key, array in arrays.items()
            if key.startswith(prefix) and key.endswith(suffix)
        }

    def dump(self, value: Mapping[str, Any]) -> dict[str, Any]:
        return {self.template.format(name): array for name, array in value.items()}

    def replace(self, value: dict[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
        return value | self.load(arrays)


@dataclass(frozen=True)
class _GroupStorage:
    group_type: type[Parameters]
    keys: _MappingStorage
    optional: bool

    def load(self, arrays: Mapping[str, Any]) -> Parameters | None:
        try:
            return self.group_type.from_arrays(self.keys.load(arrays))
        except KeyError:
            if self.optional:
                return None
            raise

    def dump(self, value: Parameters) -> dict[str, Any]:
        return self.keys.dump(value.to_arrays())

    def replace(self, value: Parameters | None, arrays: Mapping[str, Any]) -> Parameters | None:
        if not (group_arrays := self.keys.load(arrays)):
            return value
        return self.load(arrays) if value is None else value.replace_arrays(group_arrays)


@dataclass(frozen=True)
class _SequenceStorage:
    group_type: type[Parameters]
    keys: _MappingStorage

    def load(self, arrays: Mapping[str, Any]) -> tuple[Parameters, ...]:
        groups: dict[int, dict[str, Any]] = {}
        for name, array in self.keys.load(arrays).items():
            index, key = name.split(".", 1)
            groups.setdefault(int(index), {})[key] = array
        return tuple(self.group_type.from_arrays(groups[index]) for index in range(len(groups)))

    def dump(self, value: Sequence[Parameters]) -> dict[str, Any]:
        return self.keys.dump(
            {
                f"{index}.{key}": array
                for index, group in enumerate(value)
                for key, array in group.to_arrays().items()
            }
        )

    def replace(self, value: tuple[Parameters, ...], arrays: Mapping[str, Any]) -> tuple[Parameters, ...]:
        return self.load({**self.dump(value), **arrays}) if self.keys.load(arrays) else value
