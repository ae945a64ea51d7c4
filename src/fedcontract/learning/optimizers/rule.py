"""An optimizer made from a formula for one tensor. It needs no framework."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.learning.optimizers.interface import Optimizer
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers
from fedcontract.types.algebra import StructType, TensorType
from fedcontract.types.dtypes import shape_covers
from fedcontract.types.parts import in_containers, part_types

Formula = Callable[..., tuple[Any, ...]]


@attrs.frozen(eq=False)
class Rule(Optimizer):
    """Applies `formula(h, weight, gradient, *slots) -> (weight, *slots)` to each weight.

    `h` has the hyperparameters as attributes, and with `counts_steps` also `step`, which is 1 at
    first. `slots` gives the name and the first value of each tensor that is kept beside a weight.
    All have the `working_dtype`. `clip` sees the list of all gradients before the formula does.
    `loss_scale` takes the place of the model's own on a client.
    """

    formula: Formula
    hparams: Mapping[str, Any]
    slots: Mapping[str, float] = attrs.Factory(dict)
    counts_steps: bool = False
    clip: Callable[[list[Any]], list[Any]] | None = None
    loss_scale: LossScale | None = None

    def initialize(self, specs: Any) -> Any:
        specs = arrays.map_structure(_opened, specs)
        state = collections.OrderedDict(self.hparams)
        if self.counts_steps:
            state["step"] = np.int32(0)
        for name, first in self.slots.items():
            state[name] = arrays.map_structure(functools.partial(self._slot, first), specs)
        return state

    def working_dtype(self, weight: Any) -> np.dtype[Any]:
        """The dtype in which a weight's step is computed. In bfloat16, 0.999 would be 1."""
        dtype = _float_dtype(weight)
        return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype

    def _slot(self, first: float, spec: Any) -> Any:
        tensor = TensorType(self.working_dtype(spec), arrays.type_of(spec).shape)
        return arrays.full_like(tensor, first)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, weights = as_mapping(state), unpacked(weights)
        scalars = self.get_hparams(state)
        if self.counts_steps:
            scalars["step"] = state["step"] = state["step"] + 1

        slopes = _matched(weights, gradients, "gradients")
        slots = [_matched(weights, state[name], f"state's {name}") for name in self.slots]
        rows = list(zip(arrays.flatten(weights), *slots, strict=True))
        moving = [index for index, slope in enumerate(slopes) if slope is not None]
        slopes = [arrays.cast(slopes[at], self.working_dtype(rows[at][0])) for at in moving]
        for index, slope in zip(moving, self.clip(slopes) if self.clip else slopes, strict=True):
            weight, *kept = rows[index]
            own, working = _float_dtype(weight), self.working_dtype(weight)
            h = types.SimpleNamespace(**{k: arrays.cast(x, working) for k, x in scalars.items()})
            if own == working:
                rows[index] = self.formula(h, weight, slope, *kept)
            else:
                moved, *kept = self.formula(h, arrays.cast(weight, working), slope, *kept)
                rows[index] = arrays.cast(moved, own), *kept

        def column(position: int) -> Any:
            return containers.pack_sequence_as(weights, [row[position] for row in rows])

        state.update((name, column(position)) for position, name in enumerate(self.slots, 1))
        return state, column(0)

    def get_hparams(self, state: Any) -> collections.OrderedDict[str, Any]:
        fields = as_mapping(state).items()
        return collections.OrderedDict((name, x) for name, x in fields if name in self.hparams)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        state, known = as_mapping(state), list(self.get_hparams(state))
        for name, value in as_mapping(hparams).items():
            if name not in known:
                raise KeyError(f"{name!r} is not among the hyperparameters {known}.")
            state[name] = float(value) if type(value) is int else value
        return state


def as_mapping(struct: Any) -> collections.OrderedDict[str, Any]:
    """The fields of a struct, traced or not, in a new mapping that the caller may change."""
    fields = containers.to_elements(unpacked(struct))
    return collections.OrderedDict((str(name), member) for name, member in fields)


def weight_types(specs: Any) -> list[TensorType]:
    """The type of each weight in what `initialize` is given."""
    return [arrays.type_of(spec) for spec in arrays.flatten(arrays.map_structure(_opened, specs))]


def _opened(spec: Any) -> Any:
    return in_containers(spec, part_types(spec)) if isinstance(spec, StructType) else spec


def _float_dtype(weight: Any) -> np.dtype[Any]:
    found = arrays.type_of(weight)
    if found.dtype.kind in "biuU":
        raise TypeError(f"An optimizer needs floating-point weights, but one is {found}.")
    return found.dtype


def _matched(weights: Any, others: Any, what: str) -> Sequence[Any]:
    """One dense tensor or None for each weight. Shapes must match without broadcasting."""
    found: list[Any] = []

    def match(weight: Any, other: Any) -> None:
        if hasattr(type(other), "dense_shape"):
            other = _dense(other, weight)
        if other is not None:
            wanted, given = arrays.type_of(weight), arrays.type_of(other)
            shapes = wanted.shape, given.shape
            if not (shape_covers(*shapes) or shape_covers(*shapes[::-1])):
                raise TypeError(f"A weight is {wanted}, and its counterpart {given}.")
        found.append(other)

    try:
        arrays.map_structure(match, weights, others)
    except TypeError as error:
        raise ValueError(f"The weights and the {what} do not match. {error}") from None
    return found


def _dense(slices: Any, weight: Any) -> Any:
    import tensorflow as tf

    return tf.tensor_scatter_nd_add(tf.zeros_like(weight), slices.indices[:, None], slices.values)
