"""The epsilon of Gaussian noise, by the Rényi accountant of the `dp-accounting` package.

An *event* is a sum of bounded terms, each taken with a chance, plus noise of a multiple of the
bound. Neighbours differ by one term: a record in the audit, and a client in a private round.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fedcontract.extras import require
from fedcontract.types.dtypes import is_real_number
from fedcontract.types.parts import Array

# The accountant squares a multiplier. Less noise than this counts as none, and more as this much.
_LEAST_NOISE, _MOST_NOISE = 1e-50, 1e50


def calibrated(epsilon: float, delta: float, count: int, rate: float, reach: int = 1) -> float:
    """The least multiplier for a budget, where a neighbour moves the sum by `reach` bounds."""
    if not (_is_number(epsilon) and 0 < epsilon < math.inf):
        raise ValueError(f"epsilon must be positive and finite, but is {epsilon!r}.")
    dp = accounting()
    with _without_convergence_warnings():
        multiplier = dp.calibrate_dp_mechanism(
            dp.rdp.RdpAccountant,
            lambda multiplier: dp.SelfComposedDpEvent(_event(rate, multiplier / reach), count),
            epsilon,
            checked_delta(delta),
            tol=1e-4,
        )
    return float(multiplier)


def composed(kinds: Iterable[tuple[Array, int]], delta: float) -> float:
    """The epsilon of several releases, from the divergences of each kind and how often it runs."""
    delta, kinds = checked_delta(delta), list(kinds)
    if not kinds:
        return 0.0
    return float(accounting().rdp.compute_epsilon(orders(), total_divergences(kinds), delta)[0])


def total_divergences(kinds: Iterable[tuple[Array, int]]) -> Array:
    """The divergences of several releases together, by order."""
    total = np.zeros(orders().shape)
    with np.errstate(over="ignore"):
        for divergences, count in kinds:
            total += (math.inf if count > sys.float_info.max else float(count)) * divergences
    return total


@functools.lru_cache(maxsize=1024)
def divergences_of(rate: float, multiplier: float, at: tuple[float, ...] | None = None) -> Array:
    """One event's Rényi divergences, `at` these orders or the usual. They are slow, so cached."""
    return _divergences(functools.partial(_event, rate), multiplier, at, "ADD_OR_REMOVE_ONE")


@functools.lru_cache(maxsize=1024)
def divergences_of_a_draw(
    size: int, population: int, multiplier: float, at: tuple[float, ...] | None = None
) -> Array:
    """The same for so many terms drawn without replacement, if neighbours swap one for another."""
    dp = accounting()

    def event(multiplier: float) -> Any:
        return dp.SampledWithoutReplacementDpEvent(population, size, dp.GaussianDpEvent(multiplier))

    # A swap moves the sum by two bounds, and for this event the package leaves that to its caller.
    return _divergences(event, multiplier / 2, at, "REPLACE_ONE")


@functools.cache
def orders() -> Array:
    """The Rényi orders at which divergences are computed."""
    return np.asarray(accounting().rdp.RdpAccountant().orders)


def accounting() -> Any:
    """The `dp_accounting` package, or an `ImportError` that names the extra."""
    return require("dp_accounting", "privacy")


def checked_delta(value: Any) -> float:
    """A delta, or a `ValueError`."""
    if not (_is_number(value) and 0 < value < 1):
        raise ValueError(f"delta must be above 0 and below 1, but is {value!r}.")
    return float(value)


def checked_rounds(value: Any, name: str = "rounds") -> int:
    """A number of rounds or of sums, or a `ValueError`."""
    if not (_is_number(value) and isinstance(value, numbers.Integral) and int(value) > 0):
        raise ValueError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)


def checked_rate(value: Any) -> float:
    """A sampling rate, or a `ValueError`."""
    if not (_is_number(value) and 0 < value <= 1):
        raise ValueError(f"sampling_rate must be above 0 and at most 1, but is {value!r}.")
    return float(value)


def checked_multiplier(value: Any) -> float:
    """A noise multiplier, or a `ValueError`."""
    if not (_is_number(value) and 0 <= value < math.inf):
        raise ValueError(f"noise_multiplier must be finite and at least 0, but is {value!r}.")
    return float(value)


def _is_number(value: Any) -> bool:
    return is_real_number(value) and not isinstance(value, bool)


def _divergences(
    event: Callable[[float], Any], multiplier: float, at: tuple[float, ...] | None, relation: str
) -> Array:
    alphas = orders() if at is None else np.array(at)
    if multiplier < _LEAST_NOISE:
        return np.full(alphas.shape, np.inf)
    multiplier, dp = min(multiplier, _MOST_NOISE), accounting()
    accountant = dp.rdp.RdpAccountant(alphas, dp.NeighboringRelation[relation])
    with _without_convergence_warnings(), np.errstate(all="ignore"):
        found = accountant.compose(event(multiplier)).rdp
    # Extreme numbers round to a divergence that is negative or NaN, for which the accountant gives
    # an epsilon of zero. The divergence without sampling is a bound that always holds.
    return np.where(found > 0, found, alphas / (2 * multiplier**2))


def _event(rate: float, multiplier: float) -> Any:
    dp = accounting()
    if multiplier == 0:
        return dp.NonPrivateDpEvent()
    return dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))


@contextlib.contextmanager
def _without_convergence_warnings() -> Iterator[None]:
    """The accountant warns of each Rényi order that it leaves out. Its bound holds without them."""

    def keep(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
