"""An inverted index from the values of an item table's column to the items that have them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from engine.core.arrays import Array, argsort_integers, compute_offsets, find_top_k
from engine.data.readers.values import format_value, to_numbers
from engine.inference.text import fold_text

_SUGGESTION_COUNT = 3
_MAX_FUZZY_MATCH_LENGTH = 64


class ColumnIndex:
    """Strings that differ only in case and accents are one value.

    Args:
        item_count: I, the size of the catalogue.
        items, cells: (N,) item indices, and their strings or floats.

    Attributes:
        codes: (N,) each cell's value code; -1 for an empty cell.
    """

    def __init__(self, item_count: int, items: Array, cells: pa.Array) -> None:
        self._item_count, self._is_numeric = item_count, pa.types.is_floating(cells.type)
        self._code_by_key: dict[str | float, int] = {}
        self._values: list[str | float] = []  # by code, in their first spelling
        encoded = cells.dictionary_encode()
        codes = np.array([*map(self._add_value, encoded.dictionary.to_pylist()), -1])
        self.codes = codes[encoded.indices.fill_null(-1).to_numpy()]
        has_value = self.codes >= 0
        self._items = items[has_value][argsort_integers(self.codes[has_value])].astype(np.intp)
        self._offsets = compute_offsets(np.bincount(self.codes[has_value], minlength=len(self._values)))

    def compute_mask(self, values: Sequence[str]) -> Array:
        """Return an (I + 1,) mask of the items that have any of `values`. The last is an unknown item."""
        mask = np.zeros(self._item_count + 1, bool)
        for code in {self._code_by_key.get(key, -1) for key in self._to_keys(values)} - {-1}:
            mask[self._items[self._offsets[code] : self._offsets[code + 1]]] = True
        return mask

    def find_unknown(self, values: Sequence[str]) -> list[str]:
        """Return the `values` that no item has."""
        keys = self._to_keys(values)
        return [value for value, key in zip(values, keys, strict=True) if key not in self._code_by_key]

    def find_nearest(self, value: str) -> list[str]:
        """Return the column's values that are nearest to `value` in spelling or magnitude, nearest first."""
        if self._is_numeric:
            distances = np.abs(self._numbers - self._to_keys([value])[0])
            codes = sorted(find_top_k(-distances, _SUGGESTION_COUNT), key=distances.__getitem__)
        else:
            from rapidfuzz import fuzz, process

            text = fold_text(value[:_MAX_FUZZY_MATCH_LENGTH])
            matches = process.extract(text, self._texts, scorer=fuzz.ratio, limit=_SUGGESTION_COUNT)
            codes = [code for *_, code in matches]
        return [str(format_value(self._values[code])) for code in codes]

    def _add_value(self, value: str | float) -> int:
        if value != value:  # NaN
            return -1
        key = fold_text(value) if isinstance(value, str) else value
        code = self._code_by_key.setdefault(key, len(self._values))
        if code == len(self._values):
            self._values.append(value)
        return code

    def _to_keys(self, values: Sequence[str]) -> Sequence[str | float]:
        return parse_numbers(values).tolist() if self._is_numeric else [fold_text(value) for value in values]

    @cached_property
    def _numbers(self) -> Array:
        return np.array(self._values, float)

    @cached_property
    def _texts(self) -> list[str]:
        return [str(key)[:_MAX_FUZZY_MATCH_LENGTH] for key in self._code_by_key]


def parse_numbers(values: Sequence[str]) -> Array:
    """Return `values` as floats, with NaN for a string that is not a number."""
    return to_numbers(pa.array(values, pa.string()))[0]
