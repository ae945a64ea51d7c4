"""The small array that ends the weights of a PyTorch module with frozen parameters.

It has a number for each other weight. `torch_layout` writes it, and this needs no PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers
from fedcontract.types.algebra import TensorType
from fedcontract.types.values import infer_type

_OTHERS_FROZEN = (
    "These weights are of a module with other parameters frozen, so they are in another order. "
    "Pass model.to_weights(module.state_dict()), with the model that the process was built from."
)


def ends_with_roles(weights: Sequence[Any]) -> bool:
    """Whether the last of these tensors has the roles of the others."""
    return len(weights) > 1 and infer_type(weights[-1]) == TensorType(np.int8, [len(weights) - 1])


def with_same_roles(given: Any, current: Any) -> Any:
    """Traced weights, which fail if they have the `current` ones' type but not their roles."""
    if not ends_with_roles(weights := arrays.flatten(given)):
        return given
    is_same = arrays.all(arrays.equal(weights[-1], arrays.flatten(current)[-1]))
    roles = arrays.require(is_same, weights[-1], _OTHERS_FROZEN)
    return containers.pack_sequence_as(unpacked(given), [*weights[:-1], roles])
