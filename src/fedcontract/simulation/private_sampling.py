"""Choosing the clients of private rounds, so that the accountant's assumptions hold.

One client more or less must not reshuffle the others. So each client draws a lot of its own, which
depends on its id and not on its place in the population.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.executors.context import ExecutionContext
from fedcontract.ir import seeds
from fedcontract.simulation.sampling import Sampler, seed_of
from fedcontract.types.parts import Array
from fedcontract.types.source import explain


@attrs.frozen(eq=False, slots=False, kw_only=True)
class PrivateSampler(Sampler):
    """The sampler of a private run. Poisson cohorts follow the `context`'s secret, not the seed.

    A cohort `is_secret` if nothing shows who took part. If sums `are_masked`, a client that is
    alone in a round adds nothing.
    """

    context: ExecutionContext
    is_secret: bool
    keep_state: bool
    are_masked: bool
    raise_if_all_fail: bool

    @property
    def displaces(self) -> bool:
        """Whether a client that joins the population can take another's place in a cohort."""
        return self.scheme == "uniform" and self.size is not None

    def description(self) -> dict[str, Any]:
        noise_key = "fixed" if self.context.has_fixed_noise else "secret"
        return super().description() | {"lots": "by id", "noise_key": noise_key}

    def accounted_as(self, round_number: int) -> dict[str, Any]:
        """The accountant's keywords for a round. It raises if no epsilon holds for the round."""
        self._check_scheme(round_number)
        if self.displaces or not isinstance(self.scheme, str):
            return {"sampling_rate": None}
        rate = self._chance(round_number) if self.is_secret else 1.0
        takes_all = self._chance(round_number) == 1 and not self.dropout_rate
        is_never_alone = takes_all and self.raise_if_all_fail and len(self.population) > 2
        # A client that joins a lone one brings that one's update with it.
        counts_twice = self.are_masked and not is_never_alone
        terms: dict[str, Any] = {"sampling_rate": None if counts_twice else rate}
        if self.size is not None:
            terms["rate_from"] = self._fraction(round_number)
        return terms

    def _drawn(self, round_number: int) -> list[str]:
        if self.displaces:
            size = self._size(round_number)
            lots = _lots(self._tickets, "cohort", self.seed, round_number)
            positions = np.sort(np.argpartition(lots, size - 1)[:size])
        else:
            lots = _lots(self._tickets, "cohort", self.context.secret(), round_number)
            positions = np.flatnonzero(lots < self._chance(round_number))
        return [self.population[at] for at in positions]

    def _chance(self, round_number: int) -> float:
        if self.scheme == "poisson" and self.size is not None:
            size, count = self._fraction(round_number)
            return size / count
        return super()._chance(round_number)

    def _fraction(self, round_number: int) -> tuple[int, int]:
        """The size of a cohort and of the population. A site that is away leaves the rate alone."""
        count = len(self.population) + self.absent
        return self._size(round_number, count), count

    def _dropout_lots(self, sampled: Sequence[str], round_number: int) -> Array:
        return _lots(_tickets(sampled), "dropout", self.seed, round_number)

    @functools.cached_property
    def _tickets(self) -> Array:
        return _tickets(self.population)

    def _check_scheme(self, round_number: int) -> None:
        if self.displaces and self.keep_state:
            raise ValueError(
                explain(
                    "No epsilon holds for cohorts of a fixed size if clients keep state: a client "
                    "that takes another's place changes all of that one's later updates.",
                    "In place of clients_per_round, give sampling_rate, or take every client.",
                )
            )
        if self.scheme == "poisson" and self.size and self._chance(round_number) == 1:
            count = len(self.population) + self.absent
            raise ValueError(
                explain(
                    f"No epsilon holds for Poisson sampling of {count} out of {count} clients: "
                    "with one more, each of them could be left out.",
                    "Leave out clients_per_round to take every client, or give sampling_rate.",
                )
            )


def _tickets(client_ids: Sequence[str]) -> Array:
    return np.array([seeds.from_text(client) for client in client_ids], np.int64)


def _lots(tickets: Array, *keys: object) -> Array:
    """For each ticket a number from 0 up to 1, which depends on it and the keys alone."""
    for half in np.frombuffer(seed_of(*keys).to_bytes(16, "little"), "<i8"):
        tickets = seeds.mix(half, tickets)
    return np.asarray((tickets.view(np.uint64) >> np.uint64(11)) * 2.0**-53)
