"""A model's weights, apart from the model."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from fedcontract.types import containers
from fedcontract.types.source import explain


class ModelWeights(NamedTuple):
    """Two lists of tensors, such as Keras' `trainable_weights` and `non_trainable_weights`."""

    trainable: Any
    non_trainable: Any

    @classmethod
    def from_model(cls, model: Any) -> ModelWeights:
        """The variables of a Keras model or a `VariableModel`, or a PyTorch module's values."""
        if layout := _torch_layout(model):
            return cls(*layout.arrays())
        if hasattr(model, "trainable_weights"):
            return cls(list(model.trainable_weights), list(model.non_trainable_weights))
        kinds = model.trainable_variables, getattr(model, "non_trainable_variables", ())
        return cls(*map(containers.flatten, kinds))

    def assign_weights_to(self, model: Any) -> None:
        """Put these weights into a Keras, PyTorch or hand-written model: all of them, or none."""
        if layout := _torch_layout(model):
            layout.assign(*self)
            return
        variables, values = ModelWeights.from_model(model), list(map(containers.flatten, self))
        for kind, targets, given in zip(self._fields, variables, values, strict=True):
            _check_fit(kind, targets, given)
        for target, value in zip(*map(containers.flatten, (variables, values)), strict=True):
            target.assign(value)
        if hasattr(keras_model := getattr(model, "keras_model", model), "trainable_weights"):
            from fedcontract.learning.models.normalization import refresh_statistics

            refresh_statistics(keras_model)


def is_torch_module(model: Any) -> bool:
    """Whether this is a `torch.nn.Module`, other than a Keras model on the torch backend."""
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(model, torch.nn.Module)
    return is_module and not hasattr(type(model), "trainable_weights")


def is_torch_model(model: Any) -> bool:
    """Whether `from_torch_model` made this."""
    defined = sys.modules.get("fedcontract.learning.models.torch.model")
    return defined is not None and isinstance(model, defined.TorchModel)


def _torch_layout(model: Any) -> Any:
    if is_torch_module(model):
        from fedcontract.learning.models.torch_layout import Layout

        return Layout(model)
    return model.layout if is_torch_model(model) else None


def _check_fit(kind: str, targets: list[Any], values: list[Any]) -> None:
    way_out = "Build the same model, with the same layers frozen."
    if len(targets) != len(values):
        problem = f"The model has {len(targets)} {kind} weights, but {len(values)} are given."
        raise ValueError(explain(problem, way_out))
    for position, (target, value) in enumerate(zip(targets, values, strict=True)):
        wanted, given = tuple(target.shape), tuple(getattr(value, "shape", ()))
        if wanted != given:
            problem = f"The model's {kind} weight {position} has shape {wanted}, not {given}."
            raise ValueError(explain(problem, way_out))
