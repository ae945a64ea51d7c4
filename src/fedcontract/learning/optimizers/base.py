"""How an algorithm calls an optimizer, inside a federated computation. Rounds count from 0."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning.optimizers import builders, from_keras, from_torch
from fedcontract.learning.optimizers.interface import Optimizer
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.learning.optimizers.rule import Rule, as_mapping
from fedcontract.learning.optimizers.schedules import Scheduled, rate_at
from fedcontract.tracing.undecorated import local_computation
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers
from fedcontract.types.source import type_error

__all__ = ["Optimizer", "first_state", "learning_rate", "momentum", "step", "to_optimizer"]


def to_optimizer(given: Any) -> Optimizer:
    """The optimizer that an algorithm was given, or that the function it was given returns."""
    is_function = callable(given) and not isinstance(given, Optimizer)
    if is_function and _needs_an_argument(given) and importlib.util.find_spec("torch"):
        return from_torch.translate(given)
    optimizer = given() if is_function else given
    if from_torch.is_torch_optimizer(optimizer):
        raise type_error(
            f"This {type(optimizer).__name__} is bound to one module's parameters already.",
            f"Pass a function that makes it: {from_torch.EXAMPLE}.",
        )
    if from_keras.is_keras_optimizer(optimizer):
        return from_keras.translate(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Expected an optimizer but got {type(optimizer).__name__}. "
            "Use one from learning.optimizers, such as build_sgdm(0.1), or one from Keras 3. "
            f"For PyTorch's, pass {from_torch.EXAMPLE}."
        )
    return optimizer


def first_state(optimizer: Optimizer, weights: Any) -> Any:
    """An optimizer's first state, for unplaced weights or their types."""
    types = arrays.map_structure(arrays.type_of, weights)
    if _is_built_in(optimizer):
        return optimizer.initialize(types)

    def initialize() -> Any:
        if (tf := sys.modules.get("tensorflow")) and tf.inside_function():
            from fedcontract.tensorflow.specs import spec_of

            return optimizer.initialize(arrays.map_structure(spec_of, types))
        return optimizer.initialize(types)

    return local_computation(initialize, _methods(optimizer))()


def step(
    optimizer: Optimizer, state: Any, weights: Any, gradients: Any, round_number: Any
) -> tuple[Any, Any]:
    """The state and the weights after one step."""
    if isinstance(optimizer, Scheduled) and optimizer.over_rounds:
        state = as_mapping(state) | {"round_num": arrays.cast(round_number, np.int32)}
    if _is_built_in(optimizer):
        return optimizer.next(state, weights, gradients)
    traced = local_computation(optimizer.next, _methods(optimizer))
    new_state, new_weights = traced(state, weights, gradients)
    return new_state, unpacked(new_weights)


def counted_on(state: Any, steps: Any) -> Any:
    """Advance a scheduled optimizer's first state, as if it had already taken `steps` steps."""
    return as_mapping(state) | {"round_num": arrays.cast(arrays.minimum(steps, 2**30), np.int32)}


def passed_over(optimizer: Optimizer, state: Any) -> Any:
    """The state after a batch that gave no gradient. Only a schedule moves on."""
    is_scheduled = isinstance(optimizer, Scheduled)
    return counted_on(state, state["round_num"] + 1) if is_scheduled else state


def loss_scale(optimizer: Optimizer) -> LossScale | None:
    """The optimizer's loss scale, or None if it has none."""
    inner = optimizer.optimizer if isinstance(optimizer, Scheduled) else optimizer
    return inner.loss_scale if isinstance(inner, Rule) else None


def learning_rate(optimizer: Optimizer, round_number: Any) -> Any:
    """The rate of plain SGD in a round: a constant or a traced float32. Refuses all others."""
    if isinstance(optimizer, Scheduled):
        if optimizer.over_rounds and _is_plain_sgd(optimizer.optimizer):
            return rate_at(optimizer.schedule, round_number)
    elif isinstance(optimizer, Rule) and _is_plain_sgd(optimizer):
        return optimizer.hparams["learning_rate"]
    raise TypeError(
        "This algorithm needs plain SGD, such as build_sgdm(0.1): no momentum, weight decay or "
        "clipping, and a rate that changes only between rounds."
    )


def momentum(optimizer: Optimizer) -> float:
    """The momentum of SGD, which is 0 for plain SGD. Any other optimizer is refused."""
    if isinstance(optimizer, Scheduled) and optimizer.over_rounds:
        optimizer = optimizer.optimizer
    if isinstance(optimizer, Rule) and set(optimizer.hparams) <= {"learning_rate", "momentum"}:
        h = SimpleNamespace(learning_rate=1.0, momentum=optimizer.hparams.get("momentum", 0))
        # Nesterov's variant has the same hyperparameters, but its first step is longer.
        first_step = optimizer.formula(h, 0.0, 1.0, *optimizer.slots.values())[0]
        if first_step == -1 and h.momentum < 1 and not optimizer.clip:
            return float(h.momentum)
    raise TypeError(
        "This algorithm needs SGD, such as build_sgdm(0.1, 0.9): a momentum below 1 that is not "
        "Nesterov's, no weight decay or clipping, and a rate that changes only between rounds."
    )


def _needs_an_argument(function: Any) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind()
    except TypeError:
        return True
    except ValueError:  # A built-in function may have no signature.
        pass
    return False


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    return (
        isinstance(optimizer, Rule) and optimizer.formula is builders.descend and not optimizer.clip
    )


def _methods(optimizer: Optimizer) -> list[Any]:
    """The two functions of an optimizer, and of each one that it wraps."""
    fields = containers.fields_of(optimizer) or getattr(optimizer, "__dict__", {}).items()
    wrapped = [x for _, x in fields if isinstance(x, Optimizer) and x is not optimizer]
    return [optimizer.initialize, optimizer.next, *(x for y in wrapped for x in _methods(y))]


def _is_built_in(optimizer: Optimizer) -> bool:
    return isinstance(optimizer.optimizer if isinstance(optimizer, Scheduled) else optimizer, Rule)
