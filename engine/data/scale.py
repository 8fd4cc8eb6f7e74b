"""The scale of one rating column."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array

MAX_LEVELS = 101  # a finer scale than 0-100 is continuous
_GRID = 10_000  # steps are multiples of 1 / _GRID


@dataclass(frozen=True)
class Scale:
    """The lowest and highest rating, and the step between levels."""

    low: float
    high: float
    step: float | None  # None where continuous

    @classmethod
    def from_values(cls, values: Array) -> "Scale":
        """Return the coarsest even scale that holds `values`. A short one has every whole number."""
        low = round(float(values.min()), 6)
        high = round(float(values.max()), 6)
        grid = (values - low) * _GRID
        if high - low > 1e9 or not np.allclose(grid, grid.round(), rtol=0, atol=0.05):
            return cls(low, high, None)
        steps = [*grid.round().astype(np.int64), _GRID if high - low <= 13 else 0]
        step = float(np.gcd.reduce(steps)) / _GRID
        return cls(low, high, step if round((high - low) / step) < MAX_LEVELS else None)

    def clip(self, values: Array) -> Array:
        """Return `values` limited to the range of the scale."""
        return np.minimum(np.maximum(values, self.low), self.high)

    def snap(self, values: Array) -> Array:
        """Return the nearest level of the scale to each of `values`."""
        if self.step is None:
            return self.clip(values)
        return (self.low + np.floor((self.clip(values) - self.low) / self.step + 0.5) * self.step).round(6)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + (f" by {self.step:g}" if self.step else ", continuous")
