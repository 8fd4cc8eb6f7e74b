"""Encoding an item or user table as standardised numbers, and a 0/1 indicator per category and tag."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.core.arrays import Array
from engine.data.readers.values import to_numbers, to_tags

_MIN_TAG_FREQUENCY = 3  # a rarer tag, such as a name, teaches nothing about another row
_MAX_TAGS = 256


@dataclass(frozen=True)
class FeatureEncoder:
    """The F features that training chose from a table."""

    numbers: tuple[tuple[str, float, float], ...] = ()  # a column, and its mean and std after compression
    tags: tuple[tuple[str, str], ...] = ()  # a column and one of its values

    @classmethod
    def from_table(cls, table: pa.Table) -> "FeatureEncoder":
        """Return the encoder of the numeric columns and the commonest tags of `table`."""
        numbers, tags = [], []
        for name in table.column_names:
            column = table[name].combine_chunks()
            if pa.types.is_floating(column.type):
                values = compress_range(column.drop_null())
                if len(values) and values.std() > 0:
                    numbers.append((name, float(values.mean()), float(values.std())))
            else:
                counts = to_tags(column)[1].value_counts().to_pylist()
                tags += [
                    (-entry["counts"], name, entry["values"])
                    for entry in counts
                    if entry["counts"] >= _MIN_TAG_FREQUENCY
                ]
        return cls(tuple(numbers), tuple((name, tag) for _, name, tag in sorted(tags)[:_MAX_TAGS]))

    def encode(self, table: pa.Table, row_count: int) -> Array:
        """Return (`row_count`, F) float32 features of `table`: numbers, then tags. Missing values are 0."""
        features = np.zeros((row_count, len(self.numbers) + len(self.tags)), np.float32)
        for index, (name, mean, std) in enumerate(self.numbers):
            if name in table.column_names:
                scores = (compress_range(table[name].combine_chunks()) - mean) / std
                features[:, index] = np.nan_to_num(scores).clip(-4, 4)
        for name in {name for name, _ in self.tags}.intersection(table.column_names):
            row_index, tag = to_tags(table[name].combine_chunks())
            column_tags = pa.array(
                [tag if column == name else None for column, tag in self.tags], pa.string()
            )
            tag_index = np.asarray(pc.index_in(tag, column_tags).fill_null(-1))
            features[row_index[tag_index >= 0], len(self.numbers) + tag_index[tag_index >= 0]] = 1
        return features


def index_tags(column: pa.Array) -> tuple[Array, Array]:
    """Return, for every tag in every cell of `column`, its row and its index among the distinct tags."""
    row, tag = to_tags(column)
    return row, np.asarray(tag.dictionary_encode().indices)


def compress_range(column: pa.Array) -> Array:
    """Return the numbers in `column` on an arcsinh scale, since prices and counts have long tails."""
    return np.arcsinh(to_numbers(column)[0])
