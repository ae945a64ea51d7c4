"""Flower's records as values of one type. `docs/reference/flower-details.md` has the format."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fedcontract.flower.blobs import Blob
from fedcontract.flower.common import typing as records
from fedcontract.flower.common.typing import Code, Parameters, Status
from fedcontract.flower.wire.envelopes import Envelope, pack, unpack
from fedcontract.flower.wire.values import Attachments

_Record = TypeVar("_Record")

# What each of a client's methods takes and gives.
METHODS: Mapping[str, tuple[type, type]] = {
    "get_properties": (records.GetPropertiesIns, records.GetPropertiesRes),
    "get_parameters": (records.GetParametersIns, records.GetParametersRes),
    "fit": (records.FitIns, records.FitRes),
    "evaluate": (records.EvaluateIns, records.EvaluateRes),
}


def encode(record: Any, kind: type) -> Envelope:
    """Encode a record as a message. A `TypeError` names any field that cannot be sent."""
    if not isinstance(record, kind):
        raise TypeError(f"Expected a {kind.__name__} but got {type(record).__name__}.")
    tensors: Sequence[Blob] = ()
    fields, attached = dict[str, Any](), Attachments()
    for name in _field_names(kind):
        match name, value := getattr(record, name):
            case "status", Status(Code(value=code), str(text)):
                fields[name] = {"code": code, "message": text}
            case "parameters", Parameters(blobs=tensors, tensor_type=str(label)) if _are_bytes(
                tensors
            ):
                fields["tensor_type"] = label
            case "num_examples", numbers.Integral():
                fields[name] = int(value)
            case "loss", _ if hasattr(value, "__float__") and not isinstance(value, str | bytes):
                fields[name] = attached.write(float(value), name)
            case "config" | "metrics" | "properties", _:
                fields[name] = attached.write_table(value, name)
            case _:
                raise TypeError(f"{kind.__name__}.{name} cannot be this {type(value).__name__}.")
    return pack(fields, attached, tensors)


def decode(message: Envelope, kind: type[_Record]) -> _Record:
    """The record in a message, which may come from anyone. Any fault in it is a `ValueError`."""
    fields, attached = unpack(message)
    values: list[Any] = []
    for name in _field_names(kind):
        value: Any = fields.get("tensor_type" if name == "parameters" else name)
        match name, value:
            case "status", {"code": int(code), "message": str(text)}:
                values.append(Status(Code(code), text))
            case "parameters", str():
                values.append(Parameters.of_blobs(message.tensors, value))
            case "num_examples", int() if abs(value) < 2**63:
                values.append(int(value))
            case "loss", float() | {"float": _}:
                values.append(attached.read(value))
            case "loss", int() if abs(value) < 2**63:  # JavaScript writes 2.0 as 2.
                values.append(float(value))
            case "config" | "metrics" | "properties", dict():
                try:
                    values.append(attached.read_table(value))
                except RecursionError:
                    raise ValueError(f"{kind.__name__}.{name} is nested too deeply.") from None
            case _:
                raise ValueError(f"{kind.__name__}.{name} cannot be {value!r:.50}.")
    return kind(*values)


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _are_bytes(tensors: Any) -> bool:
    return isinstance(tensors, list | tuple) and all(isinstance(x, Blob) for x in tensors)
