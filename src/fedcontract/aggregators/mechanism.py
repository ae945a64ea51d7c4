"""What a privacy accountant needs to know about an aggregator."""

from __future__ import annotations

import math
from typing import Any

import attrs


def _positive(_: Any, field: attrs.Attribute[float], value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{field.name} must be positive and finite, but is {value}.")


@attrs.frozen
class GaussianMechanism:
    """Everything that one round releases, seen as one sum with Gaussian noise.

    `noise_multiplier` is the noise's standard deviation over the most that one client can add to
    that sum. It covers the count behind an adaptive clipping norm too. `clients_per_round` is the
    expected size of a cohort, by which the sum is divided.
    """

    noise_multiplier: float = attrs.field(converter=float, validator=_positive)
    clients_per_round: float = attrs.field(converter=float, validator=_positive)
