"""Choosing the clients of each round. A choice depends on the seed and the round alone."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.types.parts import Array
from fedcontract.types.source import explain

# By what factor a cohort may differ from the number by which the aggregator divides.
_LEEWAY_BY_DEFAULT, _LEEWAY_IF_CHOSEN = 1.25, 2.0
_ACCEPTED_RISK = 0.01


def generator(*keys: object) -> np.random.Generator:
    """Random numbers that depend on these keys and on nothing else."""
    return np.random.default_rng(seed_of(*keys))


def seed_of(*keys: object) -> int:
    """A 128-bit seed for these keys. A NumPy scalar counts as the Python value that it holds."""
    keys = tuple(key.item() if isinstance(key, np.generic) else key for key in keys)
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:16], "little")


def check_draws(population: int, rate: float, rounds: int, fewest: int, *, is_secure: bool) -> None:
    """Refuse Poisson sampling that is likely to draw fewer sites than a server's `min_cohort`."""
    if not 0 < rate < 1:
        return
    # A round with no site is empty, and so is a secure one with a single site.
    counts = range(1 + is_secure, min(fewest, population + 1))
    chance = sum(_binomial(population, rate, count) for count in counts)
    if (risk := 1 - max(1 - chance, 0) ** rounds) > _ACCEPTED_RISK:
        raise ValueError(
            f"With a chance of {risk:.0%}, some round would draw fewer of the {population} "
            f"sites than the server's min_cohort of {fewest}, and the study would fail. "
            "Draw more sites, or a fixed number of them with clients_per_round."
        )


def _binomial(trials: int, rate: float, count: int) -> float:
    ways = math.log(math.comb(trials, count))
    return math.exp(ways + count * math.log(rate) + (trials - count) * math.log1p(-rate))


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Sampler:
    """How a run chooses its cohorts, and who drops out of them.

    `scheme` is `"uniform"`, `"poisson"`, a list of cohorts, or a function of the round's number
    that returns one. `size` is a number of clients, a function of the round, or None for all.
    Poisson sampling may have a `rate` in its place. If `is_live`, the population is the connected
    clients, `absent` counts the others, and a cohort shrinks when too few are connected.
    `divisor` is a private aggregator's `clients_per_round`, which the cohorts must fit.
    """

    population: Sequence[str]
    scheme: Any
    size: int | Callable[[int], int] | None
    rate: float | None
    dropout_rate: float
    seed: int
    is_live: bool
    divisor: float | None
    absent: int = 0

    def __attrs_post_init__(self) -> None:
        if isinstance(self.scheme, str) and self.scheme not in ("uniform", "poisson"):
            problem = f"Unknown sampling {self.scheme!r}."
            raise ValueError(explain(problem, 'Use "uniform", "poisson", or give the cohorts.'))
        if not isinstance(self.scheme, str) and self.size is not None:
            raise ValueError(explain("The cohorts are given, so leave out clients_per_round."))
        if self.rate is not None and (self.scheme != "poisson" or self.size is not None):
            problem = (
                "sampling_rate decides the cohorts, so leave out clients_per_round and any list."
            )
            raise ValueError(explain(problem))
        if self.rate is not None and not 0 < self.rate <= 1:
            raise ValueError(
                explain(f"sampling_rate is {self.rate}, but must be above 0 and at most 1.")
            )
        if not self.population:
            if self.is_live:
                return
            raise ValueError(explain("The data has no clients."))
        if isinstance(self.scheme, str):
            self._size(1)

    def description(self) -> dict[str, Any]:
        """The sampler's settings, which must not change when a run resumes."""
        ids = hashlib.sha256("\0".join(self.population).encode()).hexdigest()[:16]
        return {
            "seed": self.seed,
            "sampling": self.scheme if isinstance(self.scheme, str) else "given",
            "clients_per_round": "by round" if callable(self.size) else self.size,
            "sampling_rate": self.rate,
            "client_ids": "connected"
            if self.is_live
            else f"{len(self.population)} with the digest {ids}",
        }

    def cohort(self, round_number: int) -> tuple[list[str], list[str]]:
        """The clients of a round: those that take part, and those that drop out."""
        is_drawn = isinstance(self.scheme, str)
        sampled = self._drawn(round_number) if is_drawn else self._given(round_number)
        self._check_size(sampled, round_number)
        if not self.dropout_rate:
            return sampled, []
        drops = self._dropout_lots(sampled, round_number) < self.dropout_rate
        return list(itertools.compress(sampled, ~drops)), list(itertools.compress(sampled, drops))

    def check_draws(self, rounds: int, fewest: int, *, is_secure: bool) -> None:
        """As the function `check_draws`, with the rate of the first round."""
        if self.scheme == "poisson":
            check_draws(len(self.population), self._chance(1), rounds, fewest, is_secure=is_secure)

    def _drawn(self, round_number: int) -> list[str]:
        """Draw a cohort, in a time that does not grow with the population."""
        count, size = len(self.population), self._size(round_number)
        random = generator("cohort", self.seed, round_number)
        if self.scheme == "poisson":
            size = int(random.binomial(count, self._chance(round_number)))
        return [self.population[at] for at in np.sort(random.choice(count, size, replace=False))]

    def _dropout_lots(self, sampled: Sequence[str], round_number: int) -> Array:
        return generator("dropout", self.seed, round_number).random(len(sampled))

    def _chance(self, round_number: int) -> float:
        return self.rate or self._size(round_number) / len(self.population)

    def _size(self, round_number: int, count: int | None = None) -> int:
        count = count or len(self.population)
        size = self.size(round_number) if callable(self.size) else self.size
        size = count if size is None else size
        size = min(size, count) if self.is_live else size
        if not isinstance(size, int | np.integer) or not 1 <= size <= count:
            problem = f"clients_per_round is {size!r}, but the data has {count} clients."
            raise ValueError(explain(problem, "Give a whole number from 1 to that."))
        return int(size)

    def _check_size(self, sampled: Sequence[str], round_number: int) -> None:
        if self.divisor is None:
            return
        is_given = not isinstance(self.scheme, str)
        size = len(sampled) if is_given else self._chance(round_number) * len(self.population)
        is_chosen = is_given or self.size is not None or self.rate is not None
        leeway = _LEEWAY_IF_CHOSEN if is_chosen else _LEEWAY_BY_DEFAULT
        is_too_large = size * (1 - self.dropout_rate) > leeway * self.divisor + 1
        # Later on, a small cohort is no slip: sites leave.
        is_too_small = round_number == 1 and not is_given and self.divisor > leeway * size + 1
        if is_too_large or is_too_small:
            raise ValueError(
                explain(
                    f"Round {round_number} would have {size:.4g} clients, but the private "
                    f"aggregator divides their sum by its clients_per_round of {self.divisor:g}. "
                    f"That multiplies the update by {size / self.divisor:.3g}.",
                    f"Build the aggregator for {size:.4g} clients, or draw about {self.divisor:g} "
                    "with train's sampling_rate or clients_per_round.",
                )
            )

    def _given(self, round_number: int) -> list[str]:
        if not callable(self.scheme) and round_number > len(self.scheme):
            raise ValueError(explain(f"No cohort is given for round {round_number}."))
        given = (
            self.scheme(round_number) if callable(self.scheme) else self.scheme[round_number - 1]
        )
        if isinstance(given, str) or len(set(cohort := list(map(str, given)))) < len(cohort):
            problem = f"The cohort of round {round_number} is {given!r:.200}."
            raise ValueError(explain(problem, "A cohort is a list of distinct client ids."))
        return cohort
