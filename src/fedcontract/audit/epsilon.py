"""The epsilon of noisy record sums, for adding or removing one record."""

from __future__ import annotations

from collections.abc import Mapping

from fedcontract.ir.accountant import (
    calibrated,
    checked_multiplier,
    checked_rate,
    checked_rounds,
    composed,
    divergences_of,
)

# A kind of noisy sum: its sampling rate and its noise multiplier.
Event = tuple[float, float]


def epsilon_of(events: Mapping[Event, int], delta: float) -> float:
    """The epsilon of noisy sums together, given how many have each rate and noise multiplier.

    >>> round(fc.audit.epsilon_of({(0.01, 1.0): 1000}, delta=1e-5), 2)
    2.1
    """
    kinds = (
        (divergences_of(checked_rate(rate), checked_multiplier(multiplier)), checked_rounds(count))
        for (rate, multiplier), count in events.items()
    )
    return composed(kinds, delta)


def noise_multiplier_of(
    epsilon: float, delta: float, *, count: int, sampling_rate: float = 1.0
) -> float:
    """The least noise multiplier, to within 1e-4, with which that many sums keep to a budget."""
    return calibrated(epsilon, delta, checked_rounds(count, "count"), checked_rate(sampling_rate))
