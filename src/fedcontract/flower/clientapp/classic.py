"""A classic client behind a `ClientApp`: making one, and its calls as messages for mods."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from fedcontract.flower.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.common.typing import Code, Parameters, Status
from fedcontract.flower.wire import classic
from fedcontract.flower.wire.classic import METHODS

# It takes a `Context`, or in its older form an id, and returns a `Client` or a `NumPyClient`.
ClientFn = Callable[[Any], Any]

MESSAGE_TYPES = {method: "train" if method == "fit" else method for method in METHODS}
_METHOD_FOR = {message_type: method for method, message_type in MESSAGE_TYPES.items()}
# The key under which a model with no tensors keeps its `tensor_type`.
_NO_TENSORS = "_empty"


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
    result = call(client_fn, method, from_content(message.content, takes), context)
    # Sending it checks each field, and makes NumPy's and PyTorch's numbers plain.
    plain: Any = classic.decode(classic.encode(result, gives), gives)
    return Message(to_content(plain), reply_to=message)


def to_content(record: Any) -> RecordDict:
    """An `Ins` or `Res` record, with each field under a name such as "fitins.parameters"."""
    content = RecordDict()
    for field in dataclasses.fields(record):
        name = f"{type(record).__name__.lower()}.{field.name}"
        match value := getattr(record, field.name):
            case Parameters(tensors, stype):
                named = {str(at): x for at, x in enumerate(tensors)} or {_NO_TENSORS: b""}
                content[name] = ArrayRecord({k: _labelled(x, stype) for k, x in named.items()})
            case Status(code, text):
                content[name] = ConfigRecord(code=code.value, message=text)
            case dict():  # A classic config may hold lists that a ConfigRecord would refuse.
                content[name] = ConfigRecord.unchecked(value)
            case _:
                content[name] = MetricRecord({field.name: value})
    return content


def from_content(content: RecordDict, kind: Any) -> Any:
    """The `Ins` or `Res` record that `to_content` was given."""
    values: list[Any] = []
    for field in dataclasses.fields(kind):
        if (name := f"{kind.__name__.lower()}.{field.name}") not in content:
            raise ValueError(
                f"A classic client's message needs the record {name!r}, but this one has "
                f"{list(content)}. A ClientApp with a client_fn goes with a ServerApp that has a "
                "server_fn, and one with @app.train() goes with @app.main()."
            )
        match field.name, record := content[name]:
            case "parameters", _:
                tensors = [array.data for key, array in record.items() if key != _NO_TENSORS]
                values.append(Parameters(tensors, next((x.stype for x in record.values()), "")))
            case "status", _:
                values.append(Status(Code(record["code"]), record["message"]))
            case "loss" | "num_examples", _:
                values.append(record[field.name])
            case _:
                values.append(dict(record))
    return kind(*values)


def _labelled(tensor: bytes, stype: str) -> Array:
    array = Array("", (), stype, tensor)
    with contextlib.suppress(TypeError, ValueError):  # A `Client` may send any bytes.
        array.dtype, array.shape = str(array.tensor.dtype), array.tensor.shape
    return array
