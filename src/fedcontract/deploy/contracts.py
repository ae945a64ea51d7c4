"""A contract as both ends of a deployment hold it, and the contracts that a server hands out."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Iterable

import attrs

from fedcontract.compiler.plan import ClientStage, Plan, Slot
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy import exchanges
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.ir import files, nodes

_RECENT = 16


@attrs.frozen(eq=False, slots=False)
class Contract:
    """A computation's file, the file's hash, and its plan, which each end compiles for itself."""

    file: bytes
    sha256: str
    plan: Plan

    @classmethod
    def of(cls, body: nodes.Body) -> Contract:
        """The contract of a computation."""
        file = files.write(body).SerializeToString()
        return cls(file, hashlib.sha256(file).hexdigest(), plan_of(body))

    @functools.cached_property
    def parameters(self) -> tuple[exchanges.Parameter, ...]:
        """The parameters that differ from client to client."""
        return tuple(exchanges.client_parameters(self.plan))

    @functools.cached_property
    def messages(self) -> tuple[pb.Exchange, ...]:
        """Each exchange as the protocol describes it."""
        return tuple(exchanges.messages(self.plan, self.parameters))

    @functools.cached_property
    def site_stages(self) -> tuple[ClientStage, ...]:
        """For each exchange, the share of its stage that a site runs."""
        return tuple(exchanges.site_stage(self.plan, each) for each in self.plan.exchanges)

    @functools.cached_property
    def weights(self) -> frozenset[Slot]:
        """The clients' scalars by whose sum the server divides another aggregate, as in a mean."""
        return exchanges.weights(self.plan)


class Contracts:
    """The contracts that a server announces to new clients, and the ones it has lately called."""

    def __init__(self, announced: Iterable[nodes.Body]) -> None:
        self._announced = {body: Contract.of(body) for body in announced}
        self._recent: dict[nodes.Body, Contract] = {}
        self._lock = threading.Lock()

    @property
    def announced(self) -> list[str]:
        """The hashes of the announced contracts."""
        return [contract.sha256 for contract in self._announced.values()]

    def of(self, body: nodes.Body) -> Contract:
        """The contract of a computation, which clients can then fetch."""
        contract = self._announced.get(body) or self._recent.get(body) or Contract.of(body)
        with self._lock:
            self._recent.pop(body, None)
            self._recent = dict([*self._recent.items(), (body, contract)][-_RECENT:])
        return contract

    def file(self, sha256: str) -> bytes | None:
        """The file that has this hash."""
        with self._lock:
            known = [*self._announced.values(), *self._recent.values()]
        return next((contract.file for contract in known if contract.sha256 == sha256), None)
