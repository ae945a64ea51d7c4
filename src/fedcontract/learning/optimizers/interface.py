"""The interface of an optimizer."""

from __future__ import annotations

import abc
import collections
import types
from typing import Any


class Optimizer(abc.ABC):
    """An optimizer as two pure functions.

    A subclass writes them with operators and `fedcontract.arrays`, with JAX or with TensorFlow.
    """

    def __class_getitem__(cls, parameters: Any) -> types.GenericAlias:
        # Programs written for TFF derive from `Optimizer[State, Weights, Hparams]`.
        return types.GenericAlias(cls, parameters)

    @abc.abstractmethod
    def initialize(self, specs: Any) -> Any:
        """The first state, for weights with the dtypes and shapes in a struct of specs."""

    @abc.abstractmethod
    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        """The new state and the new weights."""

    def get_hparams(self, state: Any) -> collections.OrderedDict[str, Any]:
        """The hyperparameters in a state, by name."""
        return collections.OrderedDict()

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        """A state with new values for some of its hyperparameters."""
        return state
