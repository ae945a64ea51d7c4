"""Learning rates that change. A schedule is part of the computation, so nothing is traced again."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.learning.optimizers import branching
from fedcontract.learning.optimizers.interface import Optimizer
from fedcontract.learning.optimizers.rule import as_mapping
from fedcontract.tracing.computation import decorate
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.undecorated import trace_leaf
from fedcontract.tracing.value import Value, is_tensor
from fedcontract.types.algebra import TensorType
from fedcontract.types.mismatch import expect
from fedcontract.types.pytorch import from_tensor, is_torch_tensor

Schedule = Callable[[Any], Any]


def schedule_learning_rate(optimizer: Optimizer, schedule_fn: Schedule) -> Optimizer:
    """An optimizer whose rate is `schedule_fn(i)` in step `i`, counted from 0.

    The server takes one step a round. A client takes one step a batch, and starts from 0 in each
    round. The exception is a warm-up that is longer than a round: the count then runs on across
    rounds.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an Optimizer to schedule but got {type(optimizer).__name__}.")
    if not callable(schedule_fn):
        raise TypeError(f"Expected a function as schedule_fn but got {schedule_fn!r}.")
    return Scheduled(optimizer, schedule_fn, over_rounds=False)


@attrs.frozen(eq=False)
class Scheduled(Optimizer):
    """Wraps an optimizer, counts its steps, and sets its rate from the count.

    With `over_rounds`, an algorithm sets the count to the round's number before each step.
    """

    optimizer: Optimizer
    schedule: Schedule
    over_rounds: bool

    def initialize(self, specs: Any) -> Any:
        inner = self.optimizer.initialize(specs)
        if not isinstance(inner, dict) or "learning_rate" not in inner:
            raise KeyError(
                "Only an optimizer whose state is a dict with a 'learning_rate' can be scheduled. "
                "One that has a schedule already has none."
            )
        return _state(np.int32(0), inner)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        count, inner = state["round_num"], as_mapping(state["optimizer"])
        inner["learning_rate"] = rate_at(self.schedule, count)
        inner, weights = self.optimizer.next(inner, weights, gradients)
        return _state(count + 1, inner), weights

    def get_hparams(self, state: Any) -> collections.OrderedDict[str, Any]:
        return self.optimizer.get_hparams(state["optimizer"])

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return _state(state["round_num"], self.optimizer.set_hparams(state["optimizer"], hparams))


def warm_up_steps(optimizer: Optimizer) -> int:
    """Roughly how many steps a schedule by steps takes to reach its peak. 0 if it starts there."""
    if not isinstance(optimizer, Scheduled) or optimizer.over_rounds:
        return 0
    rates = {0: 0.0}
    with contextlib.suppress(Exception):  # A table may end, or a rate be unknown until run time.
        for count in sorted({0, *(round(2 ** (n / 4)) for n in range(96))}):
            rates[count] = float(optimizer.schedule(count))
    return max(rates, key=rates.__getitem__)


def _state(count: Any, inner: Any) -> collections.OrderedDict[str, Any]:
    # The rate is left out, so that nobody can set one that the schedule would then overrule.
    inner = as_mapping(inner)
    inner.pop("learning_rate", None)
    return collections.OrderedDict(round_num=count, optimizer=inner)


def rate_at(schedule: Schedule, count: Any) -> Any:
    """A schedule's float32 rate. A traced count needs a framework only if the schedule does."""
    if isinstance(count, Value):
        declared = count.type_signature
        try:
            return federated_computation(lambda x: _traced(schedule, schedule, x), declared)(count)
        except TypeError as error:
            trace = functools.partial(trace_leaf, failure=error)
        return decorate(trace, (lambda x: rate_at(schedule, x), declared))(count)
    if hasattr(count, "to_concrete_value") or is_torch_tensor(count):  # JAX's tracer, or PyTorch.
        return _traced(schedule, schedule, count)
    if is_tensor(count) and not hasattr(count, "numpy"):
        import tensorflow as tf

        # `tf.function` allows `if` beside TensorFlow's ops, and drops the ops of a failed attempt.
        return _traced(schedule, tf.function(schedule), count)
    return _rate(from_tensor(schedule(int(count))))


def _traced(schedule: Schedule, on_tensors: Schedule, count: Any) -> Any:
    # A float behaves as Python's int does in `0.1 / count`, but cannot be an index.
    number = arrays.cast(count, np.float32)
    try:
        return _rate(branching.over_all_branches(schedule, number))
    except branching.UsedAsKeyError:
        raise
    except Exception:  # It is more than plain Python, and each library refuses in its own way.
        with contextlib.suppress(Exception):
            return _rate(on_tensors(number))
    try:
        return _rate(on_tensors(count))
    except Exception as error:
        raise TypeError(
            "The learning rate's schedule cannot be traced. It must turn one number, a tensor, "
            "into another with operators, `if`, fedcontract.arrays, JAX, PyTorch or TensorFlow "
            f"ops, and not with `math` or NumPy. It raised {type(error).__name__}: {error}"
        ) from error


def _rate(result: Any) -> Any:
    rate = arrays.cast(result, np.float32)
    expect(TensorType(np.float32), arrays.type_of(rate), "as the result of a schedule")
    return rate
