"""Messages as envelopes. `docs/reference/flower-details.md` has the format."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

from fedcontract.flower.app import Array, ArrayRecord, Error, Message, Metadata, MetricRecord
from fedcontract.flower.app.records import RECORD_KINDS, Record, RecordDict
from fedcontract.flower.blobs import Blob
from fedcontract.flower.wire.envelopes import Envelope, pack, unpack
from fedcontract.flower.wire.values import Attachments

# Three bytes of JSON can become a list of 60, so the size of a reply is no bound on its memory.
_MOST_JSON_VALUES = 2**24
_MOST_AXES = 64


def encode_message(message: Message) -> Envelope:
    """A message as an envelope that shares its arrays' blobs. A `TypeError` names a bad entry."""
    metadata = {x.name: getattr(message.metadata, x.name) for x in dataclasses.fields(Metadata)}
    attached, tensors = Attachments(), list[Blob]()
    fields: dict[str, Any] = {"metadata": attached.write_table(metadata, "metadata")}
    if message.has_error():
        fields["error"] = _written_error(message.error)
    else:
        fields["content"] = {
            name: _written_record(record, f"content[{name!r}]", attached, tensors)
            for name, record in message.content.items()
        }
    return pack(fields, attached, tensors)


def decode_instruction(envelope: Envelope) -> Message:
    """The message that `encode_message` was given. Any fault in it is a `ValueError`."""
    fields, attached = unpack(envelope)
    try:
        metadata = Metadata(**attached.read_table(fields.get("metadata")))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"The message's metadata cannot be read: {error}") from None
    return Message(_read_body(fields, attached, envelope), metadata=metadata)


def decode_reply(envelope: Envelope, instruction: Message) -> Message:
    """A node's reply, whose metadata follow from the instruction. Any fault is a `ValueError`."""
    if sum(map(envelope.fields.count, (b",", b"[", b"{"))) > _MOST_JSON_VALUES:
        raise ValueError(
            f"The reply has more than {_MOST_JSON_VALUES:,} values. Send long lists as arrays."
        )
    reply = Message(_read_body(*unpack(envelope), envelope), reply_to=instruction)
    reply.metadata.message_id = f"{instruction.metadata.message_id}-reply"
    return reply


def _written_error(error: Error) -> dict[str, Any]:
    if not isinstance(error.code, numbers.Integral) or not isinstance(error.reason, str | None):
        found = f"{type(error.code).__name__} and {type(error.reason).__name__}"
        raise TypeError(f"Expected an int and a str as an Error's code and reason but got {found}.")
    return {"code": int(error.code), "reason": error.reason}


def _written_record(
    record: Any, where: str, attached: Attachments, tensors: list[Blob]
) -> dict[str, Any]:
    name = next((name for name, kind in RECORD_KINDS.items() if isinstance(record, kind)), None)
    if name is None:
        raise TypeError(f"Expected a record at {where} but got {type(record).__name__}.")
    checked = _checked(name, record)  # A list may have been changed since it was set.
    if not isinstance(checked, ArrayRecord):
        return {"kind": name, "of": attached.write_table(checked, where)}
    table = {}
    for key, array in checked.items():
        labels = {"dtype": array.dtype, "shape": array.shape, "stype": array.stype}
        table[key] = {"tensor": len(tensors), **attached.write_table(labels, f"{where}[{key!r}]")}
        if not isinstance(array.blob, Blob):
            found = type(array.blob).__name__
            raise TypeError(f"Expected bytes as the data of {where}[{key!r}] but got {found}.")
        tensors.append(array.blob)
    return {"kind": name, "of": table}


def _read_body(
    fields: dict[str, Any], attached: Attachments, envelope: Envelope
) -> RecordDict | Error:
    match fields.get("content"), fields.get("error"):
        case None, {"code": int(code), "reason": str() | None as reason}:
            return Error(code, reason)
        case dict(content), None:
            unread = dict(enumerate(envelope.tensors))
            return RecordDict({k: _read_record(k, x, attached, unread) for k, x in content.items()})
    raise ValueError("The message must have either content, or an error with a code and a reason.")


def _read_record(
    name: str, written: Any, attached: Attachments, unread: dict[int, Blob]
) -> Record[Any]:
    try:
        match written:
            case {"kind": "ArrayRecord", "of": dict(table)}:
                return ArrayRecord.unchecked({k: _read_array(x, unread) for k, x in table.items()})
            case {"kind": str(kind), "of": table} if kind in RECORD_KINDS:
                return _checked(kind, attached.read_table(table))
        raise ValueError("It is none of the three kinds of record.")
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The record {name!r:.50} cannot be read. {error}") from None


def _read_array(written: Any, unread: dict[int, Blob]) -> Array:
    match written:
        case {"tensor": int(at), "dtype": str(dtype), "shape": list(shape), "stype": str(stype)}:
            # If one could be named many times, a small reply would stand for a huge model.
            if at not in unread:
                raise ValueError(f"Tensor {at} is missing, or is used twice.")
            if len(shape) <= _MOST_AXES and all(type(n) is int and _fits(n) for n in shape):
                return Array(dtype, shape, stype, unread.pop(at))
    raise ValueError(f"Expected an array's tensor, dtype, shape and stype but got {written!r:.80}.")


def _checked(kind: str, entries: Any) -> Record[Any]:
    record = RECORD_KINDS[kind].unchecked({})
    record.update(entries)
    if isinstance(record, MetricRecord):  # Metrics are averaged as floats, which must not overflow.
        for key, value in record.items():
            values = value if isinstance(value, list) else [value]
            if not all(isinstance(x, float) or _fits(x) for x in values):
                raise ValueError(f"The metric {key!r:.50} has an integer of more than 64 bits.")
    return record


def _fits(number: int) -> bool:
    return -(2**63) <= number < 2**64
