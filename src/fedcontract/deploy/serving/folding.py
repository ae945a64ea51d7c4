"""Folding the answers of one exchange into its aggregates, one at a time."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from typing import IO, Any

import numpy as np

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import Exchange, Slot, joined
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.secure.layout import Layout
from fedcontract.ir import seeds


class Folding:
    """The totals of an exchange so far, and the values that the server keeps for each client."""

    def __init__(
        self, contract: Contract, exchange: Exchange, shared: Mapping[Slot, Any], layout: Layout
    ) -> None:
        self._exchange, self._shared, self._layout = exchange, dict(shared), layout
        self._types = [*(slot.type for slot in exchange.up), *layout.types]
        self.masked_total = np.zeros(layout.size, np.uint64)
        self._weights: Collection[Slot] = contract.weights.intersection(exchange.up)
        self._client_seeds = contract.plan.client_seeds
        steps = [aggregate.accumulate for aggregate in exchange.aggregates]
        self._accumulate = joined(steps, (slot for step in steps for slot in step.parameters))
        zero = joined([aggregate.zero for aggregate in exchange.aggregates], ())
        self._totals = EagerMachine().run(zero, (), shared)
        self.as_is: dict[Slot, dict[str, Any]] = {slot: {} for slot in exchange.as_is}

    @property
    def answer_size(self) -> int | None:
        """The size that an answer must have, if its types fix it."""
        return payloads.fixed_size(self._types)

    @property
    def totals(self) -> dict[Slot, Any]:
        """The value of each output of the aggregates that are not masked."""
        outputs = (slot for aggregate in self._exchange.aggregates for slot in aggregate.outputs)
        return dict(zip(outputs, self._totals, strict=True))

    def take(self, client: str, answer: IO[bytes]) -> None:
        """Fold in one client's answer, or raise and change nothing."""
        up, received = self._exchange.up, payloads.decode(answer, self._types)
        own = dict(zip(up, received, strict=False))
        for slot in self._weights:
            if not 0 <= own[slot] < np.inf:
                problem = f"A weight must be finite and not negative, but is {own[slot]}."
                raise payloads.PayloadError(problem)
        if self._client_seeds is not None:
            own[self._client_seeds] = seeds.from_text(client)
        values = collections.ChainMap(own, self._shared)
        self._totals = EagerMachine().run(self._accumulate, self._totals, values)
        self.masked_total += self._layout.unpacked(received[len(up) :])
        for slot, members in self.as_is.items():
            members[client] = own[slot]
