"""The rule by which a site stops, which holds however a server chooses its rounds.

The accountant states epsilon at the Rényi order that suits the sums best. A server that sees each
answer could steer the next round's noise towards the order that suits that answer, and the bound
would no longer be proved. At an order that is fixed before the first answer it is: stopping there
is a Rényi filter (Feldman and Zrnic, 2021).

So the first round fixes the order, as the one at which that round could be repeated most often.
For repeats of it, or if no sum samples, the site then stops exactly where the accountant would.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import numpy as np

from fedcontract.audit.epsilon import Event
from fedcontract.ir.accountant import accounting, divergences_of, orders, total_divergences
from fedcontract.types.parts import Array


@attrs.frozen(eq=False)
class Budget:
    """A policy's limit, at a site whose first round with noise took `first_sums`."""

    max_epsilon: float
    delta: float
    first_sums: Mapping[Event, int]

    def allows(self, sums: Mapping[Event, int]) -> bool:
        """Whether these sums, which are all that the site would have run, keep to the limit."""
        at = [self._position()]
        epsilon, _ = accounting().rdp.compute_epsilon(orders()[at], _total(sums)[at], self.delta)
        return bool(epsilon <= self.max_epsilon)

    def used(self, sums: Mapping[Event, int]) -> float:
        """The share of the budget that these sums take. Unlike epsilons, shares add up."""
        return float(self._shares(sums)[self._position()]) if sums else 0.0

    def _position(self) -> int:
        return int(np.argmin(self._shares(self.first_sums)))

    def _shares(self, sums: Mapping[Event, int]) -> Array:
        """At each order, their divergence over the largest that keeps epsilon to the limit."""
        order = orders()
        most = self.max_epsilon - np.log1p(-1 / order) + np.log(self.delta * order) / (order - 1)
        with np.errstate(all="ignore"):
            return np.where(most > 0, _total(sums) / most, np.inf)


def _total(sums: Mapping[Event, int]) -> Array:
    return total_divergences((divergences_of(*event), count) for event, count in sums.items())
