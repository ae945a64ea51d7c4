"""The one type in which every call and every reply travels."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract.flower.blobs import Blob
from fedcontract.flower.wire.values import Attachments
from fedcontract.types.algebra import StructType, TensorType


class Envelope(NamedTuple):
    """Three parts: the tensors of models, the other fields as JSON, and attachments to those."""

    tensors: Sequence[Blob]
    fields: bytes
    attachments: Sequence[bytes]

    @property
    def size(self) -> int:
        """The number of bytes."""
        return sum(map(len, (*self.tensors, self.fields, *self.attachments)))


@attrs.frozen(eq=False)
class Parcel:
    """An envelope whose strings may all lie in files."""

    tensors: Sequence[Blob]
    others: Sequence[Blob]

    @classmethod
    def of(cls, envelope: Envelope) -> Parcel:
        """The parcel of an envelope's own strings."""
        return cls(envelope.tensors, [envelope.fields, *envelope.attachments])

    def opened(self) -> Envelope:
        """The envelope, whose tensors stay where they are."""
        fields, *attachments = map(bytes, self.others)
        return Envelope(self.tensors, fields, attachments)


_STRINGS = TensorType(np.str_, [None])
ENVELOPE = StructType(
    [("tensors", _STRINGS), ("fields", TensorType(np.str_)), ("attachments", _STRINGS)], Envelope
)
NOTHING = Envelope((), b"{}", ())


def pack(
    fields: Mapping[str, Any], attached: Attachments | None = None, tensors: Sequence[Blob] = ()
) -> Envelope:
    """An envelope that holds these fields as JSON."""
    return Envelope(tensors, json.dumps(fields).encode(), attached.items if attached else ())


def unpack(envelope: Envelope) -> tuple[dict[str, Any], Attachments]:
    """An envelope's JSON fields, and the `Attachments` that read the values in them."""
    try:
        fields = json.loads(envelope.fields)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The fields of the message are not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("The fields of the message are not a JSON object.")
    return fields, Attachments(envelope.attachments)
