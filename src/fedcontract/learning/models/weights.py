"""A model's weights, apart from the model."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedcontract.types import containers
from fedcontract.types.source import explain


class ModelWeights(NamedTuple):
    """Two lists of tensors: Keras' `trainable_weights` and `non_trainable_weights`, in order."""

    trainable: Any
    non_trainable: Any

    @classmethod
    def from_model(cls, model: Any) -> ModelWeights:
        """The variables of a Keras model or a `VariableModel`."""
        if hasattr(model, "trainable_weights"):
            return cls(list(model.trainable_weights), list(model.non_trainable_weights))
        return cls(list(model.trainable_variables), list(model.non_trainable_variables))

    def assign_weights_to(self, model: Any) -> None:
        """Put these weights into a Keras model or a `VariableModel`. If they do not fit, none is."""
        variables = ModelWeights.from_model(model)
        pairs = []
        for kind, targets, values in zip(self._fields, variables, self, strict=True):
            given = [
                tuple(np.shape(x) if np.isscalar(x) else x.shape)
                for x in containers.flatten(values)
            ]
            wanted = [tuple(target.shape) for target in targets]
            if given != wanted:
                problem = (
                    f"The model's {kind} weights have the shapes {wanted}, but these have {given}."
                )
                raise ValueError(
                    explain(problem, "Build the same model, with the same layers frozen.")
                )
            pairs += zip(targets, containers.flatten(values), strict=True)
        for target, value in pairs:
            target.assign(value)
