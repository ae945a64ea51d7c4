"""Flower's calls as contracts. In each, a site runs one Python leaf on the envelope it is sent."""

from __future__ import annotations

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np

from fedcontract.flower.wire.envelopes import ENVELOPE, Envelope
from fedcontract.python.decorator import python_computation
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map
from fedcontract.types.algebra import CLIENTS, FederatedType


class AppName(NamedTuple):
    """What a server and its sites must agree on. The defaults are for an app with no folder."""

    name: str = "unnamed"
    version: str = "0"

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def leaf(self) -> str:
        """The Python leaf that runs the app, which a site's policy must name."""
        return leaf_name(f"app.{self.name}")

    @property
    def contract(self) -> Computation:
        """The contract of each of the app's calls. Its name is the app's name and version."""
        return _mapping(self.leaf, str(self))


def node_id_of(client_id: str) -> int:
    """A site's node id, which both ends work out from its name."""
    return int.from_bytes(hashlib.sha256(client_id.encode()).digest()[:7])


def leaf_name(method: str) -> str:
    """The name under which an edge client serves one of its methods."""
    return f"flower.{method}"


def calling(method: str) -> Computation:
    """The contract `instructions -> replies`, which calls a method on edge clients."""
    return _mapping(leaf_name(method), f"flower_{method}")


def parts_of(envelope: Envelope) -> list[Any]:
    """An envelope's string tensors, as a payload takes them. No file is read."""
    tensors, fields, attachments = envelope
    return [np.fromiter(tensors, object), fields, np.fromiter(attachments, object)]


@functools.cache
def _mapping(leaf_name: str, name: str) -> Computation:
    def on_the_client(instructions: Envelope) -> Envelope:
        raise NotImplementedError("Each site binds this name to a function of its own.")

    leaf = python_computation(on_the_client, ENVELOPE, result=ENVELOPE, name=leaf_name)

    def call(instructions: Any) -> Any:
        return federated_map(leaf, instructions)

    call.__name__ = name
    contract: Computation = federated_computation(call, FederatedType(ENVELOPE, CLIENTS))
    return contract
