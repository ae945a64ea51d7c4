"""The privacy that rounds spend, by the Rényi accountant of the `dp-accounting` package.

Two populations are neighbours if one has a client that the other lacks. Under Poisson sampling,
that client adds at most one clipping norm to a round's sum. Under any other it may take the place
of another client, which moves the sum by up to two, so the noise counts for half.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.extras import require
from fedcontract.types.dtypes import is_real_number
from fedcontract.types.parts import Array
from fedcontract.types.source import type_error

_FIELDS = ("noise_multiplier", "sampling_rate", "rounds")


@attrs.frozen
class _Round:
    noise_multiplier: float
    sampling_rate: float | None
    rate_from: tuple[int, int] | None = None

    def event(self) -> Any:
        dp = _dp_accounting()
        if self.noise_multiplier == 0:
            return dp.NonPrivateDpEvent()
        if self.sampling_rate is None:
            return dp.GaussianDpEvent(self.noise_multiplier / 2)
        return dp.PoissonSampledDpEvent(
            self.sampling_rate, dp.GaussianDpEvent(self.noise_multiplier)
        )


class PrivacyAccountant:
    """Counts private rounds, and gives the epsilon that they have spent.

    `sampling_rate` is the chance with which each client joined the round, secretly and on its own:
    Poisson sampling, or 1 if all took part. Leave it out for any other way to choose a cohort.
    If the chance was worked out as m over the population's size n, give `rate_from=(m, n)` too.
    To carry on from an earlier accountant, pass its `ledger`.

    >>> mechanism = fc.aggregators.GaussianMechanism(noise_multiplier=1.0, clients_per_round=100)
    >>> accountant = fc.learning.PrivacyAccountant()
    >>> accountant.record(mechanism, sampling_rate=0.01)
    >>> accountant.ledger
    [{'noise_multiplier': 1.0, 'sampling_rate': 0.01, 'rounds': 1}]
    """

    def __init__(self, ledger: Iterable[Mapping[str, Any]] = ()) -> None:
        _dp_accounting()  # A missing extra should stop a run before its first round.
        if not isinstance(ledger, Iterable):
            raise type_error(
                f"Expected a ledger but got {ledger!r:.100}.",
                "Pass a history's `privacy_spent`, or an accountant's `ledger`.",
            )
        self._rounds: collections.Counter[_Round] = collections.Counter()
        for entry in ledger:
            if not isinstance(entry, Mapping) or set(entry) - {"rate_from"} != set(_FIELDS):
                raise ValueError(
                    f"A ledger's entry has the keys {_FIELDS}, but got {entry!r:.200}."
                )
            multiplier, rate = _multiplier(entry["noise_multiplier"]), _rate(entry["sampling_rate"])
            kind = _Round(multiplier, rate, _fraction(entry.get("rate_from")))
            self._rounds[kind] += _count(entry["rounds"])

    @property
    def ledger(self) -> list[dict[str, Any]]:
        """A copy of the record as plain JSON data, with one entry for each kind of round."""
        return [
            dict(zip(_FIELDS, (kind.noise_multiplier, kind.sampling_rate, count), strict=True))
            | ({"rate_from": list(kind.rate_from)} if kind.rate_from else {})
            for kind, count in self._rounds.items()
        ]

    def record(
        self,
        mechanism: GaussianMechanism | None,
        *,
        sampling_rate: float | None = None,
        rate_from: tuple[int, int] | None = None,
    ) -> None:
        """Count one round, even an empty or repeated one. Without noise, epsilon is infinite."""
        self._rounds[_round_of(mechanism, sampling_rate, rate_from)] += 1

    def epsilon(self, delta: float) -> float:
        """The epsilon of all the recorded rounds together."""
        return _epsilon(self._rounds, delta)

    def epsilon_after(
        self,
        mechanism: GaussianMechanism | None,
        delta: float,
        *,
        sampling_rate: float | None = None,
        rate_from: tuple[int, int] | None = None,
    ) -> float:
        """What `epsilon` would be after one more round, which is not recorded."""
        one_more = collections.Counter([_round_of(mechanism, sampling_rate, rate_from)])
        return _epsilon(self._rounds + one_more, delta)


def noise_multiplier_for(
    epsilon: float, delta: float, *, rounds: int, sampling_rate: float | None = None
) -> float:
    """The least noise multiplier, to within 1e-4, with which that many rounds keep to a budget."""
    if not (_is_number(epsilon) and 0 < epsilon < math.inf):
        raise ValueError(f"epsilon must be positive and finite, but is {epsilon!r}.")
    dp, count, rate = _dp_accounting(), _count(rounds), _rate(sampling_rate)
    with _without_convergence_warnings():
        multiplier = dp.calibrate_dp_mechanism(
            dp.rdp.RdpAccountant,
            lambda multiplier: dp.SelfComposedDpEvent(_Round(multiplier, rate).event(), count),
            epsilon,
            _delta(delta),
            tol=1e-4,
        )
    return float(multiplier)


def _epsilon(rounds: Mapping[_Round, int], delta: float) -> float:
    delta = _delta(delta)
    if not rounds:
        return 0.0
    divergences = sum(count * _divergences(kind) for kind, count in rounds.items())
    return float(_dp_accounting().rdp.compute_epsilon(_orders(), divergences, delta)[0])


@functools.cache
def _orders() -> Array:
    return np.asarray(_dp_accounting().rdp.RdpAccountant().orders)


@functools.lru_cache(maxsize=1024)
def _divergences(kind: _Round) -> Any:
    """One round's Rényi divergences, by order. They are slow to compute, so they are cached."""
    with _without_convergence_warnings():
        of_the_sum = _dp_accounting().rdp.RdpAccountant().compose(kind.event()).rdp
    return of_the_sum + (_of_a_changed_rate(*kind.rate_from) if kind.rate_from else 0)


def _of_a_changed_rate(expected: int, population: int) -> Array:
    """The privacy lost because adding or removing a client changes the others' sampling rate.

    The round is taken as two releases: which of the others were drawn, and then the noisy sum given
    that. The first is a coin for each of them, whose bias differs between the two populations.
    A population of just `expected` clients is never run, and so is no neighbour.
    """
    orders = _orders()

    def of_a_coin(one: float, other: float) -> Any:
        heads = orders * math.log(one) + (1 - orders) * math.log(other)
        tails = orders * math.log1p(-one) + (1 - orders) * math.log1p(-other)
        return np.logaddexp(heads, tails) / (orders - 1)

    bounds = [np.zeros_like(orders)]
    for shared in range(max(population - 1, expected + 1), population + 1):
        chances = expected / shared, expected / (shared + 1)
        bounds += [shared * of_a_coin(*chances), shared * of_a_coin(*reversed(chances))]
    return np.asarray(np.max(bounds, axis=0))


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


def _dp_accounting() -> Any:
    return require("dp_accounting", "privacy")


def _round_of(mechanism: GaussianMechanism | None, sampling_rate: Any, rate_from: Any) -> _Round:
    if not isinstance(mechanism, GaussianMechanism | None):
        raise type_error(
            f"Expected a GaussianMechanism but got {mechanism!r:.100}.",
            "Pass the `privacy` attribute of the learning process or of the aggregation factory.",
        )
    multiplier = mechanism.noise_multiplier if mechanism else 0.0
    return _Round(multiplier, _rate(sampling_rate), _fraction(rate_from))


def _is_number(value: Any) -> bool:
    return is_real_number(value) and not isinstance(value, bool)


def _multiplier(value: Any) -> float:
    if not (_is_number(value) and 0 <= value < math.inf):
        raise ValueError(f"noise_multiplier must be finite and at least 0, but is {value!r}.")
    return float(value)


def _rate(value: Any) -> float | None:
    if value is not None and not (_is_number(value) and 0 < value <= 1):
        raise ValueError(f"sampling_rate must be above 0 and at most 1, or None, but is {value!r}.")
    return None if value is None else float(value)


def _fraction(value: Any) -> tuple[int, int] | None:
    match value:
        case None:
            return None
        case [numbers.Integral() as m, numbers.Integral() as n] if 0 < int(m) < int(n) < 2**53:
            return int(m), int(n)
    raise ValueError(f"rate_from must be whole numbers m and n with 0 < m < n, not {value!r:.100}.")


def _count(value: Any) -> int:
    if not (_is_number(value) and isinstance(value, numbers.Integral) and int(value) > 0):
        raise ValueError(f"rounds must be a positive integer, but is {value!r}.")
    return int(value)


def _delta(value: Any) -> float:
    if not (_is_number(value) and 0 < value < 1):
        raise ValueError(f"delta must be above 0 and below 1, but is {value!r}.")
    return float(value)
