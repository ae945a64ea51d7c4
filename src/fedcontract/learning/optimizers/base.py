"""What an optimizer is, and how a federated computation calls one."""

from __future__ import annotations

import abc
from typing import Any

from fedcontract import arrays
from fedcontract.ir.leaves import kind_module
from fedcontract.tensorflow import computation as tf_computation
from fedcontract.tracing.value import unpacked


class Optimizer(abc.ABC):
    """An optimizer as two pure functions. A subclass may use TensorFlow in both."""

    @abc.abstractmethod
    def initialize(self, specs: Any) -> Any:
        """The first state, for weights with the dtypes and shapes in a struct of specs."""

    @abc.abstractmethod
    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        """The new state and the new weights."""


class ArrayOptimizer(Optimizer):
    """An optimizer written with `arrays` alone, which needs no leaf of its own."""


def first_state(optimizer: Optimizer, weights: Any) -> Any:
    """In a federated computation, an optimizer's first state for unplaced weights."""
    types = arrays.map_structure(arrays.type_of, weights)
    if isinstance(optimizer, ArrayOptimizer):
        return optimizer.initialize(types)
    specs = arrays.map_structure(kind_module("tensorflow", "specs").spec_of, types)

    def initialize() -> Any:
        return optimizer.initialize(specs)

    return tf_computation(initialize)()


def step(
    optimizer: Optimizer, state: Any, weights: Any, gradients: Any, round_number: Any
) -> tuple[Any, Any]:
    """In a federated computation, the state and weights after one step. Rounds count from 0."""
    if isinstance(optimizer, ArrayOptimizer):
        return optimizer.next(*map(unpacked, (state, weights, gradients)))
    new_state, new_weights = tf_computation(optimizer.next)(state, weights, gradients)
    return new_state, unpacked(new_weights)


def to_optimizer(given: Any) -> Optimizer:
    """The optimizer that an algorithm was given, or that the function it was given returns."""
    optimizer = given() if callable(given) else given
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer but got {type(optimizer).__name__}.")
    return optimizer


def learning_rate(optimizer: Optimizer, round_number: Any) -> Any:
    """The rate of plain SGD in a round."""
    if type(optimizer).__name__ != "_Sgdm" or getattr(optimizer, "momentum", 0):
        raise TypeError("This algorithm needs plain SGD, such as build_sgdm(0.1) with no momentum.")
    return getattr(optimizer, "learning_rate")  # noqa: B009
