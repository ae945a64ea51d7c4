"""What a privacy accountant needs to know about an aggregator, and how a contract carries it."""

from __future__ import annotations

import math
import re
from typing import Any

import attrs

from fedcontract.compiler.disclosure.noise import MECHANISM_NAME, NUMBER
from fedcontract.ir import nodes
from fedcontract.tracing.computation import Computation
from fedcontract.types.source import type_error

_WITHOUT_NOISE = re.compile(rf"clipped_mean\({NUMBER}\)")
_POSITIVE: list[Any] = [attrs.validators.gt(0), attrs.validators.lt(math.inf)]
_ZERO_OR_MORE: list[Any] = [attrs.validators.ge(0), attrs.validators.lt(math.inf)]


@attrs.frozen
class GaussianMechanism:
    """Everything that one round releases, seen as one sum with Gaussian noise.

    `noise_multiplier` is the noise's standard deviation over the most that one client can add to
    that sum. It covers the count behind an adaptive clipping norm too. `clients_per_round` is the
    expected size of a cohort, by which the sum is divided.

    `clip` is the clipping norm if that is fixed, and otherwise 0. It is not accounted, but tells a
    model's statistics how much room they have.
    """

    noise_multiplier: float = attrs.field(converter=float, validator=_POSITIVE)
    clients_per_round: float = attrs.field(converter=float, validator=_POSITIVE)
    clip: float = attrs.field(
        default=0.0, converter=float, validator=_ZERO_OR_MORE, eq=False, repr=False
    )


def declared(computation: Computation, mechanism: GaussianMechanism | None) -> Computation:
    """The computation, renamed so that its name declares the mechanism of its noise.

    A computation is left unchanged if it has no noise, or already declares a mechanism inside.
    """
    if not isinstance(mechanism, GaussianMechanism | None):
        raise type_error(f"Expected a GaussianMechanism as privacy, but got {mechanism!r:.100}.")
    if mechanism is None or not has_noise(computation) or mechanism_in(computation):
        return computation
    name = f"gaussian_mechanism{attrs.astuple(mechanism)}"
    return Computation(attrs.evolve(computation.body, name=name))


def mechanism_of(body: nodes.Body) -> GaussianMechanism | None:
    """The mechanism that a program was declared to be, if any."""
    match = MECHANISM_NAME.fullmatch(body.name)
    return GaussianMechanism(*match.groups()) if match else None


def mechanism_in(computation: Computation) -> GaussianMechanism | None:
    """The first mechanism that is declared in a computation, at any depth."""
    return next(filter(None, map(mechanism_of, nodes.bodies_in(computation.body))), None)


def declared_without_noise(computation: Computation, clients_per_round: float) -> Computation:
    """A private mean without noise, renamed so that its name declares the number it divides by."""
    return Computation(attrs.evolve(computation.body, name=f"clipped_mean({clients_per_round})"))


def divisor_in(computation: Computation) -> float | None:
    """The size of a cohort that the private means in a computation expect, with noise or not."""
    bodies = nodes.bodies_in(computation.body)
    found = [x.clients_per_round for x in map(mechanism_of, bodies) if x]
    found += [float(x[1]) for body in bodies if (x := _WITHOUT_NOISE.fullmatch(body.name))]
    return max((x for x in found if x != 1), default=None)  # Dividing by 1 makes a total.


def has_noise(computation: Computation) -> bool:
    """Whether a computation uses `federated_noise`, at any depth."""
    return "federated_noise" in nodes.intrinsics_in(computation.body)
