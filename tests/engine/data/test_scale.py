import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data.scale import Scale


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([1, 3, 5], (1, 5, 1)),
        ([1, 4.5, 5], (1, 5, 0.5)),
        ([20, 60, 100, 40], (20, 100, 20)),
        (range(101), (0, 100, 1)),
        (np.float32([0.1, 0.3, 9.9]).tolist(), (0.1, 9.9, 0.2)),
        ([0.123, 0.77, 4], (0.123, 4, None)),
        ([4], (4, 4, 1)),
    ],
)
def test_the_scale_that_covers_values(values, scale):
    assert Scale.from_values(np.array(values, float)) == Scale(*scale)


@given(st.lists(st.integers(-20, 20), min_size=1), st.sampled_from([1, 0.5, 0.1, 5]), st.floats(-200, 200))
def test_snapping_keeps_real_ratings_and_stays_on_the_scale(steps, size, guess):
    values = np.array(steps) * size
    scale = Scale.from_values(values.astype(float))
    np.testing.assert_allclose(scale.snap(values), values, atol=1e-6)
    snapped = scale.snap(np.array([guess]))
    assert scale.low <= snapped[0] <= scale.high
    assert abs(snapped - scale.clip(np.array([guess]))) <= scale.step / 2 + 1e-6
