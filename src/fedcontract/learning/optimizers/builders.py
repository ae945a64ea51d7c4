"""The usual optimizers, with the arguments and formulas that they have in TFF.

In a formula, `w` is a weight, `g` its gradient and `h` the hyperparameters. A `learning_rate` is a
number, or a function of the round's number, counted from 0.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from fedcontract import arrays
from fedcontract.learning.optimizers.interface import Optimizer
from fedcontract.learning.optimizers.rule import Formula, Rule
from fedcontract.learning.optimizers.schedules import Schedule, Scheduled
from fedcontract.tracing.value import Value, is_tensor

MOMENTS = {"accumulator": 0.0, "preconditioner": 0.0}


def build_sgdm(learning_rate: float | Schedule = 0.01, momentum: float | None = None) -> Optimizer:
    """Gradient descent. With momentum, `v = momentum * v + g` takes the gradient's place."""
    checked = 0.0 if momentum is None else _checked("momentum", momentum)
    if isinstance(checked, float) and checked == 0:
        return _build(descend, {}, learning_rate)
    return _build(_momentum, {"accumulator": 0.0}, learning_rate, momentum=checked)


def descend(h: Any, w: Any, g: Any) -> tuple[Any]:
    """The formula of plain SGD."""
    return (w - h.learning_rate * g,)


def _momentum(h: Any, w: Any, g: Any, v: Any) -> tuple[Any, Any]:
    v = h.momentum * v + g
    return w - h.learning_rate * v, v


def build_adagrad(
    learning_rate: float | Schedule,
    initial_preconditioner_value: float = 0.1,
    epsilon: float = 1e-7,
) -> Optimizer:
    """Adagrad (Duchi et al., 2011): divide by the root of the sum of squared gradients."""
    first = _checked("initial_preconditioner_value", initial_preconditioner_value)
    return _build(adagrad, {"preconditioner": first}, learning_rate, epsilon=epsilon)


def adagrad(h: Any, w: Any, g: Any, v: Any) -> tuple[Any, Any]:
    """The formula of Adagrad."""
    v = v + g * g
    return w - h.learning_rate * g / arrays.sqrt(v + h.epsilon), v


def build_rmsprop(
    learning_rate: float | Schedule, decay: float = 0.9, epsilon: float = 1e-7
) -> Optimizer:
    """RMSprop (Tieleman and Hinton, 2012): divide by the root of a moving mean of squares."""
    return _build(_rmsprop, {"preconditioner": 0.0}, learning_rate, decay=decay, epsilon=epsilon)


def _rmsprop(h: Any, w: Any, g: Any, v: Any) -> tuple[Any, Any]:
    v = v + (g * g - v) * (1 - h.decay)
    return w - h.learning_rate * g / (arrays.sqrt(v) + h.epsilon), v


def build_adam(
    learning_rate: float | Schedule,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015): a moving mean of gradients over the root of their mean square."""
    return _build(adam, MOMENTS, learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


def adam(h: Any, w: Any, g: Any, m: Any, v: Any) -> tuple[Any, Any, Any]:
    """The formula of Adam."""
    m = m + (g - m) * (1 - h.beta_1)
    v = v + (g * g - v) * (1 - h.beta_2)
    return w - adam_step(h, m, v), m, v


def adam_step(h: Any, m: Any, v: Any) -> Any:
    """Adam's step for the moments `m` and `v`, corrected for their start at zero."""
    rate = h.learning_rate * arrays.sqrt(1 - h.beta_2**h.step) / (1 - h.beta_1**h.step)
    return rate * m / (arrays.sqrt(v) + h.epsilon)


def build_adamw(
    learning_rate: float | Schedule,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    weight_decay: float = 0.004,
) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019): Adam, and a decay that bypasses the moments."""
    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "weight_decay": weight_decay}
    return _build(_adamw, MOMENTS, learning_rate, **hparams)


def _adamw(h: Any, w: Any, g: Any, m: Any, v: Any) -> tuple[Any, Any, Any]:
    return adam(h, w - h.learning_rate * h.weight_decay * w, g, m, v)


def build_yogi(
    learning_rate: float | Schedule,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
    initial_preconditioner_value: float = 1e-6,
) -> Optimizer:
    """Yogi (Zaheer et al., 2018): Adam, with a second moment that moves by additions."""
    first = _checked("initial_preconditioner_value", initial_preconditioner_value)
    slots = MOMENTS | {"preconditioner": first}
    return _build(_yogi, slots, learning_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


def _yogi(h: Any, w: Any, g: Any, m: Any, v: Any) -> tuple[Any, Any, Any]:
    square = g * g
    m = m + (g - m) * (1 - h.beta_1)
    v = v + (1 - h.beta_2) * arrays.sign(square - v) * square
    return w - adam_step(h, m, v), m, v


def decayed(formula: Formula) -> Formula:
    """A formula that first shrinks the weight by `weight_decay * learning_rate` of itself."""
    return lambda h, w, *rest: formula(h, w - w * (h.weight_decay * h.learning_rate), *rest)


def keywords_of(translation: Callable[..., Rule]) -> list[str]:
    """The settings of a framework's optimizer that a translation takes, as its keywords."""
    return inspect.getfullargspec(translation).kwonlyargs


def _build(formula: Formula, slots: Mapping[str, float], rate: Any, **others: Any) -> Optimizer:
    is_schedule = callable(rate) and not isinstance(rate, Value)
    given = {"learning_rate": 0.0 if is_schedule else rate, **others}
    hparams = {name: _checked(name, value) for name, value in given.items()}
    rule = Rule(formula, hparams, slots, counts_steps="beta_1" in hparams)
    return Scheduled(rule, rate, over_rounds=True) if is_schedule else rule


def _checked(name: str, value: Any) -> Any:
    """Check a hyperparameter's range and make it a float. A traced one is returned unchanged."""
    if isinstance(value, Value) or (is_tensor(value) and not hasattr(value, "numpy")):
        return value
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"Expected a number as {name} but got {value!r:.100}.")
    number = float(value)
    if name in ("momentum", "decay"):
        fits, wanted = 0 <= number <= 1, "from 0 to 1"
    elif name in ("beta_1", "beta_2"):
        fits, wanted = 0 <= number < 1, "at least 0 and less than 1"
    else:
        fits, wanted = 0 <= number < math.inf, "finite and nonnegative"
    if not fits:
        raise ValueError(f"{name} must be {wanted}, but it is {number}.")
    return number
