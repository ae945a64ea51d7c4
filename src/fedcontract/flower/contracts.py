"""Flower's calls as contracts. In each, a site runs one Python leaf on the envelope it is sent."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

from fedcontract.flower.wire.envelopes import ENVELOPE, Envelope
from fedcontract.python.decorator import python_computation
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map
from fedcontract.types.algebra import CLIENTS, FederatedType


def node_id_of(client_id: str) -> int:
    """A site's node id, which both ends work out from its name."""
    return int.from_bytes(hashlib.sha256(client_id.encode()).digest()[:7])


def leaf_name(method: str) -> str:
    """The name under which an edge client serves one of its methods."""
    return f"flower.{method}"


@functools.cache
def calling(method: str) -> Computation:
    """The contract `instructions -> replies`, which calls a method on edge clients."""

    def on_the_client(instructions: Envelope) -> Envelope:
        raise NotImplementedError("start_client binds this name to its client's method.")

    leaf = python_computation(on_the_client, ENVELOPE, result=ENVELOPE, name=leaf_name(method))

    def call(instructions: Any) -> Any:
        return federated_map(leaf, instructions)

    call.__name__ = f"flower_{method}"
    contract: Computation = federated_computation(call, FederatedType(ENVELOPE, CLIENTS))
    return contract
