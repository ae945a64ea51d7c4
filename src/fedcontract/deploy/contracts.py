"""A contract as both ends of a deployment hold it, and the contracts that a server hands out."""

from __future__ import annotations

import functools
import hashlib
import threading
import weakref
from collections.abc import Iterable

import attrs

from fedcontract.audit.proof import Proof, prove
from fedcontract.compiler.plan import Plan
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy import exchanges
from fedcontract.ir import files, nodes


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


@attrs.frozen(eq=False)
class SharedFile:
    """A file that clients can fetch by its hash, for as long as the server holds this object."""

    file: bytes
    sha256: str


class Contracts:
    """The contracts that a server announces to new clients, and the files that clients can fetch.

    A contract lasts as long as the computation that it was made from. It is thread-safe.
    """

    def __init__(self, announced: Iterable[nodes.Body]) -> None:
        self._lock = threading.Lock()
        self._contracts = weakref.WeakKeyDictionary[nodes.Body, Contract]()
        self._sources = weakref.WeakKeyDictionary[nodes.Body, SharedFile]()
        self._files = weakref.WeakValueDictionary[str, SharedFile]()
        self._announced = {body: self.of(body) for body in announced}

    @property
    def announced(self) -> list[str]:
        """The hashes of the announced contracts."""
        return [contract.sha256 for contract in self._announced.values()]

    def note_file(self, body: nodes.Body, file: bytes) -> SharedFile:
        """Have clients get the very file that a computation was read from, which they may pin."""
        shared = self.share(file)
        with self._lock:
            return self._sources.setdefault(body, shared)

    def of(self, body: nodes.Body) -> Contract:
        """The contract of a computation, which clients can then fetch."""
        with self._lock:
            contract, source = self._contracts.get(body), self._sources.get(body)
        if contract is None:
            source = source or self.note_file(body, files.write(body).SerializeToString())
            contract = Contract(source.file, source.sha256, plan_of(body))
            with self._lock:
                contract = self._contracts.setdefault(body, contract)
        return contract

    def share(self, file: bytes) -> SharedFile:
        """Let clients fetch a file."""
        shared = SharedFile(file, hashlib.sha256(file).hexdigest())
        with self._lock:
            return self._files.setdefault(shared.sha256, shared)

    def file(self, sha256: str) -> bytes | None:
        """The file that has this hash."""
        with self._lock:
            shared = self._files.get(sha256)
        return None if shared is None else shared.file
