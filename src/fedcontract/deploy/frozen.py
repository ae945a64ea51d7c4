"""The frozen values that a site keeps, so that a server sends it each of them once."""

from __future__ import annotations

from collections.abc import Mapping

from fedcontract.compiler.plan import Exchange, Slot
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.failures import TaskRefused
from fedcontract.fingerprints.arrays import content_hash, sealed_if_large
from fedcontract.types.parts import Array
from fedcontract.types.values import infer_type

_CONTRACTS_KEPT = 4


def hashes_of(exchange: Exchange, values: Mapping[Slot, Array]) -> dict[int, bytes]:
    """The hash of each frozen value, by its position among those that go down."""
    return {at: _hash(values[slot]) for at, slot in _frozen_slots(exchange).items()}


class FrozenValues:
    """The latest frozen values of the last few contracts, all from one study at one server.

    Only what was sent for that study is here. So a hash reaches none of the site's own values, and
    tells nothing of what another study or server has sent.
    """

    def __init__(self) -> None:
        self._server = ""
        self._by_contract: dict[str, dict[tuple[int, int], Array]] = {}  # By exchange and position.

    def held(self, work: pb.Work, exchange: Exchange) -> dict[int, Array]:
        """Those of a task's values that need not be fetched, by their positions."""
        if work.server != self._server:
            self._server, self._by_contract = work.server, {}
        known = {_hash(x): x for own in self._by_contract.values() for x in own.values()}
        held = {}
        for at, slot in _frozen_slots(exchange).items():
            value = known.get(work.frozen.get(at, b""))
            if value is not None and slot.type.is_assignable_from(infer_type(value)):
                held[at] = value
        return held

    def keep(self, work: pb.Work, exchange: Exchange, values: dict[Slot, Array]) -> None:
        """Check a task's frozen values and keep them, in place of the contract's earlier ones."""
        named = {at: x for at, x in _frozen_slots(exchange).items() if at in work.frozen}
        if not named:
            return
        for at, slot in named.items():
            values[slot] = sealed_if_large(values[slot])
            if _hash(values[slot]) != work.frozen[at]:
                raise TaskRefused(f"A frozen {slot.type} does not have the task's hash for it.")
        own = self._by_contract.pop(work.contract, {})
        own |= {(exchange.index, at): values[slot] for at, slot in named.items()}
        kept = [*self._by_contract.items(), (work.contract, own)]
        self._by_contract = dict(kept[-_CONTRACTS_KEPT:])


def _frozen_slots(exchange: Exchange) -> dict[int, Slot]:
    frozen = set(exchange.frozen)
    return {at: slot for at, slot in enumerate(exchange.down) if slot in frozen}


def _hash(array: Array) -> bytes:
    return bytes.fromhex(content_hash(array))
