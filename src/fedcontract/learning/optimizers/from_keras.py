"""Keras 3 optimizers, as rules with Keras' formulas. Whatever is not translated is refused.

Only an optimizer's settings are read. It is never built, run or changed.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.learning.optimizers import builders
from fedcontract.learning.optimizers.interface import Optimizer
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.learning.optimizers.rule import Rule
from fedcontract.learning.optimizers.schedules import Scheduled


def is_keras_optimizer(given: Any) -> bool:
    """Whether this is a Keras optimizer. If Keras has not been imported, it cannot be one."""
    return "keras" in sys.modules and isinstance(given, sys.modules["keras"].optimizers.Optimizer)


def translate(given: Any) -> Optimizer:
    """An optimizer that takes the steps that a new Keras optimizer with these settings would."""
    import keras

    if keras.backend.backend() == "torch":  # There, each class stands for a subclass.
        raise TypeError(
            "A Keras optimizer is not supported on Keras' torch backend. "
            "Use one from learning.optimizers, or a function that makes one of torch.optim."
        )
    loss_scale = None
    if type(given) is keras.optimizers.LossScaleOptimizer:
        given, loss_scale = given.inner_optimizer, LossScale.of(given)
    name = type(given).__name__
    if name not in _TRANSLATIONS or type(given) is not getattr(keras.optimizers, name):
        raise TypeError(
            f"The Keras optimizer {type(given).__module__}.{name} is not supported. Use one of "
            f"Keras' own {', '.join(_TRANSLATIONS)}, or subclass learning.optimizers.Optimizer."
        )
    # Keras has no public way to read a schedule or the exclusions back.
    rate = given._learning_rate
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    if callable(rate) and not is_schedule:
        _refuse(given, "a function as learning_rate", "Use a LearningRateSchedule, or build_sgdm.")
    if any(vars(given).get(key) for key in _exclusion_attributes()):
        _refuse(given, "exclude_from_weight_decay")

    own, common = map(builders.keywords_of, (_TRANSLATIONS[name], _with_common_settings))
    for key, default in _defaults(type(given)).items():
        if key not in {"name", "learning_rate", *own, *common} and getattr(given, key) != default:
            _refuse(given, f"{key}={getattr(given, key)!r}")
    rule = _TRANSLATIONS[name](**{key: getattr(given, key) for key in own})
    rule = _with_common_settings(rule, **{key: getattr(given, key) for key in common})
    first = 0.0 if is_schedule else float(given.learning_rate)
    hparams = {key: float(x) for key, x in {"learning_rate": first, **rule.hparams}.items()}
    rule = attrs.evolve(rule, hparams=hparams, loss_scale=loss_scale)
    return Scheduled(rule, rate, over_rounds=False) if is_schedule else rule


def _exclusion_attributes() -> list[str]:
    """The attributes that hold Keras's exclusions, found by a trial since they are private."""
    import keras

    probe = keras.optimizers.SGD(name="probe")
    before = dict(vars(probe))
    probe.exclude_from_weight_decay([probe.iterations], ["any"])
    if found := [key for key, value in vars(probe).items() if before.get(key) is not value]:
        return found
    raise RuntimeError(
        f"Cannot tell where Keras {keras.__version__} keeps exclude_from_weight_decay. "
        "Upgrade fedcontract, or use an earlier Keras."
    )


def _refuse(given: Any, what: str, way_out: str = "Leave that setting out.") -> NoReturn:
    raise ValueError(f"Keras' {type(given).__name__} is not supported with {what}. {way_out}")


def _defaults(optimizer_class: type) -> dict[str, Any]:
    """Every setting of a class. `get_config` would fail on a schedule that has no config."""
    return {
        parameter.name: parameter.default
        for base in reversed(optimizer_class.__mro__)
        for parameter in inspect.signature(base.__init__).parameters.values()  # type: ignore[misc]
        if parameter.default is not parameter.empty
    }


def _with_common_settings(
    rule: Rule, *, weight_decay: Any, clipnorm: Any, global_clipnorm: Any, clipvalue: Any
) -> Rule:
    if weight_decay:
        hparams = {**rule.hparams, "weight_decay": weight_decay}
        rule = attrs.evolve(rule, formula=builders.decayed(rule.formula), hparams=hparams)
    for clip, bound in (
        (_clip_each_norm, clipnorm),
        (_clip_norm, global_clipnorm),
        (_clip_values, clipvalue),
    ):
        if bound and bound > 0:
            return attrs.evolve(rule, clip=functools.partial(clip, float(bound)))
    return rule


def _clip_norm(bound: float, gradients: list[Any]) -> list[Any]:
    wide = [arrays.cast(g, np.promote_types(_dtype(g), np.float32)) for g in gradients]
    squares = [arrays.cast(arrays.sum(g * g), _dtype(wide[0])) for g in wide]
    scale = bound / arrays.maximum(arrays.sqrt(sum(squares, 0.0)), bound)
    return [g * arrays.cast(scale, _dtype(g)) for g in gradients]


def _clip_each_norm(bound: float, gradients: list[Any]) -> list[Any]:
    return [_clip_norm(bound, [g])[0] for g in gradients]


def _clip_values(bound: float, gradients: list[Any]) -> list[Any]:
    return [arrays.clip(g, -bound, bound) for g in gradients]


def _dtype(tensor: Any) -> np.dtype[Any]:
    return arrays.type_of(tensor).dtype


def _sgd(*, momentum: float, nesterov: bool) -> Rule:
    def formula(h: Any, w: Any, g: Any, v: Any) -> tuple[Any, ...]:
        step = h.learning_rate * g
        v = h.momentum * v - step
        return w + (h.momentum * v - step if nesterov else v), v

    if not momentum:
        return Rule(builders.descend, {})
    return Rule(formula, {"momentum": momentum}, {"velocity": 0.0})


def _adam(*, beta_1: float, beta_2: float, epsilon: float, amsgrad: bool) -> Rule:
    def with_peak(h: Any, w: Any, g: Any, m: Any, v: Any, peak: Any) -> tuple[Any, ...]:
        _, m, v = builders.adam(h, w, g, m, v)
        peak = arrays.maximum(peak, v)
        return w - builders.adam_step(h, m, peak), m, v, peak

    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    if amsgrad:
        return Rule(with_peak, hparams, builders.MOMENTS | {"peak": 0.0}, counts_steps=True)
    return Rule(builders.adam, hparams, builders.MOMENTS, counts_steps=True)


def _adagrad(*, initial_accumulator_value: float, epsilon: float) -> Rule:
    slots = {"preconditioner": initial_accumulator_value}
    return Rule(builders.adagrad, {"epsilon": epsilon}, slots)


def _rmsprop(*, rho: float, momentum: float, epsilon: float, centered: bool) -> Rule:
    def formula(h: Any, w: Any, g: Any, v: Any, *optional: Any) -> tuple[Any, ...]:
        kept = list(optional)
        variance = v = h.rho * v + (1 - h.rho) * g * g
        if centered:
            mean = kept[0] = h.rho * kept[0] + (1 - h.rho) * g
            variance = v - mean * mean
        step = h.learning_rate * g / arrays.sqrt(variance + h.epsilon)
        if momentum > 0:
            step = kept[-1] = h.momentum * kept[-1] + step
        return w - step, v, *kept

    hparams, slots = {"rho": rho, "epsilon": epsilon}, {"preconditioner": 0.0}
    if centered:
        slots["mean"] = 0.0
    if momentum > 0:
        hparams["momentum"], slots["velocity"] = momentum, 0.0
    return Rule(formula, hparams, slots)


def _adamax(*, beta_1: float, beta_2: float, epsilon: float) -> Rule:
    def formula(h: Any, w: Any, g: Any, m: Any, u: Any) -> tuple[Any, ...]:
        m = m + (g - m) * (1 - h.beta_1)
        u = arrays.maximum(h.beta_2 * u, arrays.abs(g))
        return w - h.learning_rate / (1 - h.beta_1**h.step) * m / (u + h.epsilon), m, u

    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    return Rule(formula, hparams, builders.MOMENTS, counts_steps=True)


def _nadam(*, beta_1: float, beta_2: float, epsilon: float) -> Rule:
    def formula(h: Any, w: Any, g: Any, m: Any, v: Any, product: Any) -> tuple[Any, ...]:
        now, then = (h.beta_1 * (1 - 0.5 * 0.96**step) for step in (h.step, h.step + 1))
        product = product * now
        m = m + (g - m) * (1 - h.beta_1)
        v = v + (g * g - v) * (1 - h.beta_2)
        ahead = then * m / (1 - product * then) + (1 - now) * g / (1 - product)
        scale = arrays.sqrt(v / (1 - h.beta_2**h.step)) + h.epsilon
        return w - h.learning_rate * ahead / scale, m, v, product

    hparams = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
    return Rule(formula, hparams, builders.MOMENTS | {"product": 1.0}, counts_steps=True)


def _adadelta(*, rho: float, epsilon: float) -> Rule:
    def formula(h: Any, w: Any, g: Any, v: Any, moved: Any) -> tuple[Any, ...]:
        v = h.rho * v + (1 - h.rho) * g * g
        step = arrays.sqrt(moved + h.epsilon) * g / arrays.sqrt(v + h.epsilon)
        return w - h.learning_rate * step, v, h.rho * moved + (1 - h.rho) * step * step

    return Rule(formula, {"rho": rho, "epsilon": epsilon}, {"preconditioner": 0.0, "moved": 0.0})


def _lion(*, beta_1: float, beta_2: float) -> Rule:
    def formula(h: Any, w: Any, g: Any, m: Any) -> tuple[Any, ...]:
        direction = arrays.sign(h.beta_1 * m + (1 - h.beta_1) * g)
        return w - h.learning_rate * direction, h.beta_2 * m + (1 - h.beta_2) * g

    return Rule(formula, {"beta_1": beta_1, "beta_2": beta_2}, {"accumulator": 0.0})


_TRANSLATIONS: dict[str, Callable[..., Rule]] = {
    "SGD": _sgd,
    "Adam": _adam,
    "AdamW": _adam,
    "Adagrad": _adagrad,
    "RMSprop": _rmsprop,
    "Adamax": _adamax,
    "Nadam": _nadam,
    "Adadelta": _adadelta,
    "Lion": _lion,
}
