"""The classic API's records as the content of messages, which is how a mod sees them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from fedcontract.flower.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from fedcontract.flower.blobs import Blob
from fedcontract.flower.common import typing as records
from fedcontract.flower.common.typing import Code, Parameters, Status

__all__ = [
    "arrayrecord_to_parameters",
    "evaluateins_to_recorddict",
    "evaluateres_to_recorddict",
    "fitins_to_recorddict",
    "fitres_to_recorddict",
    "parameters_to_arrayrecord",
    "recorddict_to_evaluateins",
    "recorddict_to_evaluateres",
    "recorddict_to_fitins",
    "recorddict_to_fitres",
]

# The key under which a model with no tensors keeps its `tensor_type`.
_NO_TENSORS = "_empty"


def parameters_to_arrayrecord(parameters: Parameters, keep_input: bool = True) -> ArrayRecord:
    """A model's tensors under the keys "0", "1" and so on, with no copy of their bytes."""
    named = {str(at): blob for at, blob in enumerate(parameters.blobs)} or {_NO_TENSORS: b""}
    if not keep_input:
        parameters.tensors = []
    return ArrayRecord.unchecked(
        {k: _labelled(x, parameters.tensor_type) for k, x in named.items()}
    )


def arrayrecord_to_parameters(record: ArrayRecord, keep_input: bool = True) -> Parameters:
    """A record's arrays in order, with no copy of their bytes."""
    blobs = [array.blob for key, array in record.items() if key != _NO_TENSORS]
    tensor_type = next((array.stype for array in record.values()), "")
    if not keep_input:
        record.clear()
    return Parameters.of_blobs(blobs, tensor_type)


def to_content(record: Any, keep_input: bool = True) -> RecordDict:
    """An `Ins` or `Res` record, with each field under a name such as "fitins.parameters"."""
    content = RecordDict()
    for field in dataclasses.fields(record):
        name = f"{type(record).__name__.lower()}.{field.name}"
        match value := getattr(record, field.name):
            case Parameters():
                content[name] = parameters_to_arrayrecord(value, keep_input)
            case Status(code, text):
                content[name] = ConfigRecord(code=code.value, message=text)
            case Mapping():  # A classic config may hold lists that a ConfigRecord would refuse.
                content[name] = ConfigRecord.unchecked(dict(value))
            case _:
                content[name] = MetricRecord({field.name: value})
    return content


def from_content(kind: Any, recorddict: RecordDict, keep_input: bool = True) -> Any:
    """The `Ins` or `Res` record that `to_content` was given."""
    values: list[Any] = []
    for field in dataclasses.fields(kind):
        if (name := f"{kind.__name__.lower()}.{field.name}") not in recorddict:
            raise ValueError(
                f"A classic client's message needs the record {name!r}, but this one has "
                f"{list(recorddict)}. A ClientApp with a client_fn goes with a ServerApp that has "
                "a server_fn, and one with @app.train() goes with @app.main()."
            )
        match field.name, record := recorddict[name]:
            case "parameters", _:
                values.append(arrayrecord_to_parameters(record, keep_input))
            case "status", _:
                values.append(Status(Code(record["code"]), record["message"]))
            case "loss" | "num_examples", _:
                values.append(record[field.name])
            case _:
                values.append(dict(record))
    return kind(*values)


fitins_to_recorddict = fitres_to_recorddict = to_content
evaluateins_to_recorddict = evaluateres_to_recorddict = to_content
recorddict_to_fitins = functools.partial(from_content, records.FitIns)
recorddict_to_fitres = functools.partial(from_content, records.FitRes)
recorddict_to_evaluateins = functools.partial(from_content, records.EvaluateIns)
recorddict_to_evaluateres = functools.partial(from_content, records.EvaluateRes)


def _labelled(blob: Blob, stype: str) -> Array:
    array = Array("", (), stype, blob)
    with contextlib.suppress(TypeError, ValueError):  # A `Client` may send any bytes.
        array.dtype, array.shape = str(array.tensor.dtype), array.tensor.shape
    return array
