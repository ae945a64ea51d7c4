"""The privacy that rounds spend, counted by `ir.accountant`.

Two populations are neighbours if one has a client that the other lacks. Under Poisson sampling,
that client adds at most one clipping norm to a round's sum. Under any other it may take the place
of another client, which moves the sum by up to two, so the noise counts for half.

Noise that the clients add to record sums protects one record instead, and a ledger marks it so.
"""

from __future__ import annotations

import collections
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.ir.accountant import (
    accounting,
    calibrated,
    checked_multiplier,
    checked_rate,
    checked_rounds,
    composed,
    divergences_of,
    orders,
)
from fedcontract.types.parts import Array
from fedcontract.types.source import type_error

_FIELDS = ("noise_multiplier", "sampling_rate", "rounds")
_OPTIONAL = {"rate_from", "protects"}


@attrs.frozen
class _Round:
    noise_multiplier: float
    sampling_rate: float | None
    rate_from: tuple[int, int] | None = None
    protects: str = "client"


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
        accounting()  # A missing extra should stop a run before its first round.
        if not isinstance(ledger, Iterable):
            raise type_error(
                f"Expected a ledger but got {ledger!r:.100}.",
                "Pass a history's `privacy_spent`, or an accountant's `ledger`.",
            )
        self._rounds: collections.Counter[_Round] = collections.Counter()
        for entry in ledger:
            if not isinstance(entry, Mapping) or set(entry) - _OPTIONAL != set(_FIELDS):
                raise ValueError(
                    f"A ledger's entry has the keys {_FIELDS}, but got {entry!r:.200}."
                )
            multiplier = checked_multiplier(entry["noise_multiplier"])
            rate, fraction = _rate(entry["sampling_rate"]), _fraction(entry.get("rate_from"))
            kind = _Round(multiplier, rate, fraction, _unit(entry.get("protects", "client")))
            self._rounds[kind] += checked_rounds(entry["rounds"])

    @property
    def ledger(self) -> list[dict[str, Any]]:
        """A copy of the record as plain JSON data, with one entry for each kind of round."""
        return [
            dict(zip(_FIELDS, (kind.noise_multiplier, kind.sampling_rate, count), strict=True))
            | ({"rate_from": list(kind.rate_from)} if kind.rate_from else {})
            | ({"protects": kind.protects} if kind.protects != "client" else {})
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

    def record_noisy_sums(self, noisy_sums: Mapping[tuple[float, float], int]) -> None:
        """Count a round that protects single records, given the `noisy_sums` of its proof."""
        for (rate, multiplier), count in noisy_sums.items():
            kind = _Round(checked_multiplier(multiplier), checked_rate(rate), protects="record")
            self._rounds[kind] += checked_rounds(count)

    def epsilon(self, delta: float) -> float:
        """The epsilon of all the rounds, or infinity if some protect clients and others records."""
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
    rate, reach = _rate_and_reach(_rate(sampling_rate))
    return calibrated(epsilon, delta, checked_rounds(rounds), rate, reach)


def _epsilon(rounds: Mapping[_Round, int], delta: float) -> float:
    epsilon = composed(((_divergences(kind), count) for kind, count in rounds.items()), delta)
    return epsilon if len({kind.protects for kind in rounds}) < 2 else math.inf


def _rate_and_reach(sampling_rate: float | None) -> tuple[float, int]:
    """The rate that earns credit, and by how many clipping norms a neighbour moves the sum."""
    return (1.0, 2) if sampling_rate is None else (sampling_rate, 1)


@functools.lru_cache(maxsize=1024)
def _divergences(kind: _Round) -> Array:
    rate, reach = _rate_and_reach(kind.sampling_rate)
    of_the_sum = divergences_of(rate, kind.noise_multiplier / reach)
    return of_the_sum + _of_a_changed_rate(*kind.rate_from) if kind.rate_from else of_the_sum


def _of_a_changed_rate(expected: int, population: int) -> Array:
    """The privacy lost because adding or removing a client changes the others' sampling rate.

    The round is taken as two releases: which of the others were drawn, and then the noisy sum given
    that. The first is a coin for each of them, whose bias differs between the two populations.
    A population of just `expected` clients is never run, and so is no neighbour.
    """
    alpha = orders()

    def of_a_coin(one: float, other: float) -> Any:
        heads = alpha * math.log(one) + (1 - alpha) * math.log(other)
        tails = alpha * math.log1p(-one) + (1 - alpha) * math.log1p(-other)
        return np.logaddexp(heads, tails) / (alpha - 1)

    bounds = [np.zeros_like(alpha)]
    for shared in range(max(population - 1, expected + 1), population + 1):
        chances = expected / shared, expected / (shared + 1)
        bounds += [shared * of_a_coin(*chances), shared * of_a_coin(*reversed(chances))]
    return np.asarray(np.max(bounds, axis=0))


def _round_of(mechanism: GaussianMechanism | None, sampling_rate: Any, rate_from: Any) -> _Round:
    if not isinstance(mechanism, GaussianMechanism | None):
        raise type_error(
            f"Expected a GaussianMechanism but got {mechanism!r:.100}.",
            "Pass the `privacy` attribute of the learning process or of the aggregation factory.",
        )
    multiplier = mechanism.noise_multiplier if mechanism else 0.0
    return _Round(multiplier, _rate(sampling_rate), _fraction(rate_from))


def _rate(value: Any) -> float | None:
    return None if value is None else checked_rate(value)


def _unit(value: Any) -> str:
    if value not in ("client", "record"):
        raise ValueError(f"protects must be 'client' or 'record', but is {value!r:.100}.")
    return str(value)


def _fraction(value: Any) -> tuple[int, int] | None:
    match value:
        case None:
            return None
        case [numbers.Integral() as m, numbers.Integral() as n] if 0 < int(m) < int(n) < 2**53:
            return int(m), int(n)
    raise ValueError(f"rate_from must be whole numbers m and n with 0 < m < n, not {value!r:.100}.")
