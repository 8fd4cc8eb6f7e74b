"""The mapping between typed parameters and stored keys."""

from dataclasses import dataclass

import numpy as np
import pytest

from engine.core.arrays import Array
from engine.core.parameters import Parameters, stored_array, stored_group, stored_mapping, stored_sequence


@dataclass(frozen=True)
class Layer(Parameters):
    weight: Array = stored_array("weight")
    bias: Array | None = stored_array("bias", optional=True)


@dataclass(frozen=True)
class Stack(Parameters):
    layers: tuple[Layer, ...] = stored_sequence(Layer, "stack.{}")
    blend: dict[str, Array] = stored_mapping("blend.{}")
    head: Layer | None = stored_group(Layer, "head.{}", optional=True)


def test_stored_arrays_round_trip_without_copies():
    keys = ["stack.0.weight", "stack.0.bias", "stack.1.weight", "blend.a", "head.weight"]
    arrays = {key: np.zeros(1) for key in keys}
    parameters = Stack.from_arrays(arrays | {"undeclared": np.zeros(1)})
    assert parameters.layers[1].bias is None and parameters.head.weight is arrays["head.weight"]
    stored = parameters.to_arrays()
    assert stored.keys() == arrays.keys() and all(stored[key] is arrays[key] for key in keys)


def test_a_sequence_is_ordered_by_index_not_by_key():
    arrays = dict(sorted((f"stack.{index}.weight", np.array(index)) for index in range(12)))
    parameters = Stack.from_arrays(arrays)
    assert [layer.weight for layer in parameters.layers] == list(range(12)) and parameters.head is None


@pytest.mark.parametrize("keys", [["stack.0.bias"], ["stack.0.weight", "stack.2.weight"]])
def test_an_incomplete_sequence_is_an_error(keys):
    with pytest.raises(KeyError):
        Stack.from_arrays({key: np.zeros(1) for key in keys})


@pytest.mark.parametrize("key", ["stack.1.weight", "stack.0.bias", "blend.b", "head.weight"])
def test_replacing_an_array_keeps_all_others(key):
    arrays = {key: np.zeros(1) for key in ("stack.0.weight", "stack.1.weight", "blend.a")}
    parameters, expected = Stack.from_arrays(arrays), arrays | {key: np.ones(1)}
    replaced = parameters.replace_arrays({key: expected[key]})
    np.testing.assert_equal(replaced.to_arrays(), expected)
    np.testing.assert_equal(parameters.to_arrays(), arrays)
    assert (replaced.layers is parameters.layers) == (not key.startswith("stack."))
