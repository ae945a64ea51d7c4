"""A contract as both ends of a deployment hold it, and the contracts that a server hands out."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Iterable

from fedcontract.audit.proof import Proof, prove
from fedcontract.compiler.plan import Plan
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy import exchanges
from fedcontract.ir import files, nodes

_RECENT = 16


class Contract:
    """A computation's file, the file's hash, and its plan, which each end compiles for itself."""

    def __init__(self, file: bytes, sha256: str, plan: Plan) -> None:
        self.file, self.sha256, self.plan = file, sha256, plan
        self.parameters = tuple(exchanges.client_parameters(plan))
        self.messages = tuple(exchanges.messages(plan, self.parameters))
        self.site_stages = tuple(exchanges.site_stage(plan, each) for each in plan.exchanges)
        self.weights = exchanges.weights(plan)

    @functools.cached_property
    def proof(self) -> Proof:
        """What one call is proved to disclose of a site's records."""
        return prove(self.plan)

    @classmethod
    def of(cls, body: nodes.Body) -> Contract:
        """The contract of a computation."""
        file = files.write(body).SerializeToString()
        return cls(file, hashlib.sha256(file).hexdigest(), plan_of(body))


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
