"""The statistics of the training data that a retriever or rating model is built for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from engine.core.arrays import Array
from engine.data.scale import Scale


@dataclass(frozen=True)
class DatasetStatistics:
    """Sizes, scales and moments. The aliases are the keys under which a bundle stores them.

    Attributes:
        item_count: the size of the catalogue.
        scales, rating_means, rating_stds: of each of the R rating columns: the overall rating, then each
            criterion. R is 0 for data with no ratings.
        kind_weights: by kind code, the signed weight of a review and of each kind of event that training saw.
            A later history may hold higher codes.
    """

    item_count: Annotated[int, Field(alias="n_items")]
    scales: tuple[Scale, ...]
    rating_means: Annotated[tuple[float, ...], Field(alias="center")]
    rating_stds: Annotated[tuple[float, ...], Field(alias="spread")]
    kind_weights: tuple[float, ...] = (1.0,)

    @property
    def criterion_count(self) -> int:
        return max(len(self.scales) - 1, 0)

    def standardise(self, values: Array, first_column: int = 0) -> Array:
        """Return (N, K) `values`, the rating columns from `first_column` on, as z-scores.

        The result is column-major, since NumPy is slow along short rows.
        """
        means, stds = self._column_statistics[:2, first_column : first_column + values.shape[-1]]
        scores = np.subtract(values, means, order="F")
        return np.divide(scores, stds, out=scores)

    def unstandardise(self, scores: Array, first_column: int = 0) -> Array:
        """Return (..., K) z-`scores` of the columns from `first_column` on as ratings, clipped to scale."""
        means, stds, low, high = self._column_statistics[:, first_column : first_column + scores.shape[-1]]
        return np.minimum(np.maximum(scores * stds + means, low), high)

    def standardise_overall(self, values: Array) -> Array:
        """Return (N,) z-scores of the overall rating in (N, R) `values`; 0 where there is none."""
        return np.nansum(self.standardise(values[:, :1]), 1)

    @cached_property
    def _column_statistics(self) -> Array:
        low, high = [scale.low for scale in self.scales], [scale.high for scale in self.scales]
        return np.array([self.rating_means, self.rating_stds, low, high])
