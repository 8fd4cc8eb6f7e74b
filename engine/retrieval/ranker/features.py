"""The names of the ranker's features, and their order in its arrays.

A *table* relates one item to another, and a *weighting* assigns a weight to each item of a history. A
*feature group* is one table under one weighting, such as `follows.last`. It scores a candidate by the
weighted sum of its relations to the history, and has two features: that score divided by the best
candidate's, and its logarithm, `follows.last.log`. The other features are item *attributes*, and their
distances from the history's mean.

Bundles store weights under these names, so the names must not change.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

DISTANCE_SUFFIX = ".distance"
NUMERIC_PREFIX = "number."  # an attribute that is a numeric column of the item table


class Table(StrEnum):
    """In the order that the kernels read them. `parameters.py` describes each."""

    EASE = auto()
    NEIGHBOURS = auto()
    FOLLOWS = auto()
    FOLLOWS_LATER = auto()
    PRECEDES = auto()
    TWO_HOPS = auto()
    TAG_HOLDERS = auto()
    BROAD_TASTE = auto()
    TASTE = auto()
    FINE_TASTE = auto()
    SURROUNDINGS = auto()
    FINE_SURROUNDINGS = auto()
    TAGS = auto()


_ITEM_GRAPHS = (Table.NEIGHBOURS, Table.FOLLOWS, Table.FOLLOWS_LATER, Table.PRECEDES, Table.TWO_HOPS)
GRAPHS = (Table.EASE, *_ITEM_GRAPHS, Table.TAG_HOLDERS)  # the sparse tables that generate candidates
TASTE_EMBEDDINGS = (Table.BROAD_TASTE, Table.TASTE, Table.FINE_TASTE)
EMBEDDINGS = (*TASTE_EMBEDDINGS, Table.SURROUNDINGS, Table.FINE_SURROUNDINGS)


class Weighting(StrEnum):
    ALL = auto()  # 1 for every item
    CLOSEST = auto()  # as ALL, with the table's entries squared
    EQUAL = auto()  # as ALL, with the table's rows scaled to unit norm
    LAST = auto()  # 1 for the latest items
    RECENT = auto()  # fast exponential decay
    SESSION = auto()  # slow exponential decay
    LOVED = auto()  # 1 for a rating in the top eighth of the scale
    DISLIKED = auto()  # 1 for a rating below the middle of the scale
    INTENT = auto()  # the logarithm of the event weight times the number of repeats


class ContextFeature(StrEnum):
    """A feature of a whole history."""

    LENGTH = auto()  # the logarithm of the number of items
    LAST_BASKET = auto()  # the logarithm of the number of items with the latest timestamp
    DISLIKED_SHARE = auto()  # the fraction of items that are disliked


WEIGHTINGS, CONTEXT_FEATURES = tuple(Weighting), tuple(ContextFeature)


class FeatureGroup(NamedTuple):
    table: Table
    weighting: Weighting

    @property
    def name(self) -> str:
        """The name of the group, and of its normalised score."""
        return f"{self.table}.{self.weighting}"

    @property
    def log_name(self) -> str:
        return f"{self.name}.log"

    @property
    def feature_names(self) -> tuple[str, str]:
        return self.name, self.log_name

    @property
    def log_offset(self) -> float:
        """Added to the normalised score before its logarithm is taken."""
        offset = 0.02 if self.table in _ITEM_GRAPHS else 0.05
        return offset**2 if self.weighting == Weighting.CLOSEST else offset


@dataclass(frozen=True)
class FeatureSet:
    """The features of one ranker.

    Attributes:
        attributes: the names of the item attributes.
        distance_attributes: those whose distance from the history's mean is a feature too.
        groups: ordered by table, then by weighting.
    """

    attributes: tuple[str, ...]
    distance_attributes: tuple[str, ...]
    groups: tuple[FeatureGroup, ...]

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "FeatureSet":
        """Return the smallest set that has the features with these `names`."""
        names = set(names)
        all_groups = (FeatureGroup(table, weighting) for table in Table for weighting in Weighting)
        groups = tuple(group for group in all_groups if names.intersection(group.feature_names))
        attribute_features = names.difference(*(group.feature_names for group in groups))
        attributes = tuple(sorted({name.removesuffix(DISTANCE_SUFFIX) for name in attribute_features}))
        return cls(attributes, tuple(name for name in attributes if name + DISTANCE_SUFFIX in names), groups)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """All F features in array order: attributes, distances, group scores, and their logarithms."""
        return (
            *self.attributes,
            *(name + DISTANCE_SUFFIX for name in self.distance_attributes),
            *(group.name for group in self.groups),
            *(group.log_name for group in self.groups),
        )

    @property
    def graph_groups(self) -> tuple[FeatureGroup, ...]:
        """The groups that generate candidates. They are the first of `groups`."""
        return tuple(group for group in self.groups if group.table in GRAPHS)

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """Return the array index of each feature in `names`."""
        return [self.names.index(name) for name in names]
