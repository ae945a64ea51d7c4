"""A classic client behind a `ClientApp`: making one, and its calls as messages for mods."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from fedcontract.flower.app import (
    Context,
    Message,
)
from fedcontract.flower.common.recorddict_compat import from_content, to_content
from fedcontract.flower.wire import classic
from fedcontract.flower.wire.classic import METHODS

# It takes a `Context`, or in its older form an id, and returns a `Client` or a `NumPyClient`.
ClientFn = Callable[[Any], Any]

MESSAGE_TYPES = {method: "train" if method == "fit" else method for method in METHODS}
_METHOD_FOR = {message_type: method for method, message_type in MESSAGE_TYPES.items()}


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


def call(client_fn: ClientFn, method: str, instructions: Any, context: Context) -> Any:
    """Make a client, and return what one of its methods makes of Flower's `Ins` record."""
    cid = str(context.node_config.get("partition-id", context.node_id))
    client = client_fn(cid if takes_cid(client_fn) else context)
    if isinstance(client, type) or not hasattr(client, "to_client"):
        raise TypeError(f"Expected a Client or a NumPyClient but got {type(client).__name__}.")
    return getattr(client.to_client(), method)(instructions)


def reply_of(client_fn: ClientFn, message: Message, context: Context) -> Message:
    """A classic client's reply to a message that holds Flower's `Ins` record."""
    if (method := _METHOD_FOR.get(message.metadata.message_type)) is None:
        raise ValueError(
            f"A ClientApp with a client_fn cannot answer {message.metadata.message_type!r}. "
            f"It answers {', '.join(_METHOD_FOR)}."
        )
    takes, gives = METHODS[method]
    result = call(client_fn, method, from_content(takes, message.content), context)
    # Sending it checks each field, and makes NumPy's and PyTorch's numbers plain.
    plain: Any = classic.decode(classic.encode(result, gives), gives)
    return Message(to_content(plain), reply_to=message)
