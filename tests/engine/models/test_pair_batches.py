"""Selection and concatenation of dataclasses of per-pair arrays."""

import pickle
from dataclasses import asdict, dataclass

import numpy as np
import pytest

from engine.core.arrays import Array
from engine.models.base import CriteriaPrediction, concatenate_pairs, select_pairs


@dataclass(frozen=True)
class Activations:
    logits: Array
    offsets: Array
    missing: Array | None = None


@pytest.mark.parametrize("hidden", [np.eye(5), Activations(np.eye(5), np.arange(5))])
def test_selected_pairs_concatenate_to_the_whole_batch(hidden):
    batch = CriteriaPrediction(np.arange(10.0).reshape(5, 2), hidden)
    parts = [select_pairs(batch, np.array([0, 1])), select_pairs(batch, slice(2, None))]
    assert [len(part.criteria) for part in parts] == [2, 3]
    joined = pickle.loads(pickle.dumps(concatenate_pairs(parts)))
    assert type(joined.aggregation_inputs) is type(hidden)
    np.testing.assert_equal(asdict(joined), asdict(batch))
