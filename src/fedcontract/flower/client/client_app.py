"""Making a client for each call, and having it answer."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fedcontract.flower.client.client import Client
from fedcontract.flower.client.numpy_client import NumPyClient
from fedcontract.flower.common.context import Context
from fedcontract.flower.missing import MESSAGE_API
from fedcontract.flower.wire import classic
from fedcontract.flower.wire.classic import METHODS
from fedcontract.flower.wire.envelopes import Envelope

ClientFn = Callable[[Any], Client | NumPyClient]


class ClientApp:
    """The client's half of `run_simulation`. `client_fn` makes a client for each call."""

    def __init__(self, client_fn: ClientFn | None = None, mods: Sequence[Any] | None = None):
        if mods:
            raise NotImplementedError(f"A mod {MESSAGE_API}.")
        self.client_fn = client_fn

    def train(self, *_: Any, **__: Any) -> NoReturn:
        """Raise an error, because Flower's message API is not offered."""
        raise NotImplementedError(f"Handling messages in a ClientApp {MESSAGE_API}.")

    evaluate = query = lifespan = train


def takes_cid(client_fn: ClientFn) -> bool:
    """Whether a `client_fn` has Flower's older form, which takes an id and not a `Context`."""
    if not callable(client_fn):
        raise TypeError(f"Expected a function as client_fn but got {type(client_fn).__name__}.")
    with contextlib.suppress(ValueError):  # A compiled function may have no signature.
        for first in inspect.signature(client_fn).parameters.values():
            is_annotated = first.annotation in (Context, "Context")
            return first.annotation in (str, "str") or (first.name == "cid" and not is_annotated)
        raise TypeError("client_fn must take one argument, a Context.")
    return False


def answer(client: Any, method: str, instructions: Envelope) -> Envelope:
    """Call a client's method on the instructions in a message, and encode its result."""
    if not isinstance(client, Client | NumPyClient):
        raise TypeError(f"Expected a Client or a NumPyClient but got {type(client).__name__}.")
    takes, gives = METHODS[method]
    result = getattr(client.to_client(), method)(classic.decode(instructions, takes))
    return classic.encode(result, gives)
