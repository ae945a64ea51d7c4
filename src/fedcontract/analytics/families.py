"""The families of `glm`, each with its canonical link, as arithmetic on a site's rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays

# Within this bound no mean overflows a secure sum, and no weight underflows to zero.
_LARGEST_PREDICTOR = 60.0


class Fit(NamedTuple):
    """How a linear predictor fits a row. The residual is the outcome less its mean."""

    residual: Any
    variance: Any
    deviance: Any


@attrs.frozen
class Family:
    """`fit(y, base, predictor)` takes the predictor in two parts, of which `base` may be large."""

    name: str
    link_name: str
    link: Callable[[float], float]
    mean: Callable[[Any], Any]
    fit: Callable[[Any, Any, Any], Fit]
    # The log-likelihood of a row whose mean is its outcome. A Gaussian's depends on the scale.
    saturated: Callable[[Any], Any] | None = None
    lowest: float = -math.inf
    highest: float = math.inf


def _gaussian(y: Any, base: Any, predictor: Any) -> Fit:
    residual = (y - base) - predictor
    return Fit(residual, np.float64(1), residual * residual)


def _binomial(y: Any, base: Any, predictor: Any) -> Fit:
    logit = base + predictor
    odds = arrays.exp(arrays.clip(logit, -_LARGEST_PREDICTOR, _LARGEST_PREDICTOR))
    # Each chance is computed by itself, since 1 - yes would round to zero.
    yes, no = odds / (1 + odds), 1 / (1 + odds)
    rarer = arrays.minimum(yes, no)
    surprise = arrays.where(rarer < 1e-8, rarer, -arrays.log(1 - rarer))
    surprise += y * arrays.maximum(-logit, 0) + (1 - y) * arrays.maximum(logit, 0)
    return Fit(y * no - (1 - y) * yes, yes * no, 2 * (surprise + _x_log_x(y) + _x_log_x(1 - y)))


def _poisson(y: Any, base: Any, predictor: Any) -> Fit:
    logarithm = arrays.minimum(base + predictor, _LARGEST_PREDICTOR)
    mean = arrays.exp(arrays.maximum(logarithm, -_LARGEST_PREDICTOR))
    log_ratio = arrays.log(arrays.where(y > 0, y, 1)) - logarithm
    return Fit(y - mean, mean, 2 * (y * log_ratio - (y - mean)))


def _logit(mean: float) -> float:
    return math.log(mean / (1 - mean))


def _logistic(logit: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logit))


def _x_log_x(x: Any) -> Any:
    return x * arrays.log(arrays.where(x > 0, x, 1))


def _log_factorial(x: Any) -> Any:
    """Stirling's series, at a point far enough out for twelve digits."""
    z, product = x + 11, x + 1
    for shift in range(2, 11):
        product = product * (x + shift)
    square = 1 / (z * z)
    series = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / z
    stirling = (z - 0.5) * arrays.log(z) - z + math.log(2 * math.pi) / 2 + series
    return stirling - arrays.log(product)


def _saturated_poisson(y: Any) -> Any:
    return _x_log_x(y) - y - _log_factorial(y)


def _saturated_binomial(y: Any) -> Any:
    return _saturated_poisson(y) + _saturated_poisson(1 - y) + 1


GAUSSIAN = Family("Gaussian", "Identity", float, np.asarray, _gaussian)
BINOMIAL = Family(
    "Binomial", "Logit", _logit, _logistic, _binomial, _saturated_binomial, lowest=0, highest=1
)
POISSON = Family("Poisson", "Log", math.log, np.exp, _poisson, _saturated_poisson, lowest=0)
_FAMILIES = {family.name.lower(): family for family in (GAUSSIAN, BINOMIAL, POISSON)}


def family_of(given: Any) -> Family:
    """The family with a name, or the one that a family object of statsmodels stands for."""
    family = _FAMILIES.get((given if isinstance(given, str) else type(given).__name__).lower())
    if family is None:
        shown = repr(given) if isinstance(given, str) else type(given).__name__
        raise ValueError(f'family must be "gaussian", "binomial" or "poisson", not {shown:.100}.')
    link = type(given.link).__name__ if hasattr(given, "link") else family.link_name
    if link.lower() != family.link_name.lower():
        raise ValueError(f"The {family.name} family has the link {family.link_name}, not {link}.")
    return family
