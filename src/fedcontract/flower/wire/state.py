"""A node's or a strategy's state as an envelope. Checkpoints store these, so the format stays."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcontract.flower.app import Array, ArrayRecord
from fedcontract.flower.app.records import RECORD_KINDS, State
from fedcontract.flower.tensors import Tensor
from fedcontract.flower.wire.envelopes import Envelope, pack, unpack
from fedcontract.flower.wire.values import Attachments


def encode_state(state: Mapping[str, Any], where: str) -> Envelope:
    """Encode a dict of records, dicts or values. A `TypeError` names what cannot be stored."""
    fields, attached = dict[str, Any](), _StateAttachments()
    for name, entry in state.items():
        if isinstance(entry, Mapping) and isinstance(name, str):
            kind = next((x for x, of in RECORD_KINDS.items() if isinstance(entry, of)), "dict")
            if isinstance(entry, ArrayRecord):
                entry = {key: _tensor_or_itself(value) for key, value in entry.items()}
            fields[name] = {"kind": kind, "of": attached.write_table(entry, f"{where}[{name!r}]")}
        else:
            fields |= attached.write_table({name: entry}, where)
    return pack(fields, attached)


def decode_state(envelope: Envelope) -> State:
    """The entries that `encode_state` was given.

    Records are not checked, because those in a checkpoint may hold values that are now refused.
    """
    fields, state = unpack(envelope)[0], State()
    attached = _StateAttachments(envelope.attachments)
    for name, entry in fields.items():
        match entry:
            case {"kind": "ArrayRecord", "of": dict(table)}:
                state[name] = ArrayRecord.unchecked(
                    {k: attached.read_array(x) for k, x in table.items()}
                )
            case {"kind": str(kind), "of": table} if kind in RECORD_KINDS:
                state[name] = RECORD_KINDS[kind].unchecked(attached.read_table(table))
            case {"kind": "dict", "of": table}:
                state[name] = attached.read_table(table)
            case _:
                state[name] = attached.read(entry)
    return state


class _StateAttachments(Attachments):
    """Also keeps an `Array` as what it is, with its labels and whatever bytes it has."""

    def write(self, value: Any, where: str) -> Any:
        match value:
            case Tensor():
                return {"npy": self._attach(bytes(value.file))}
            case Array():
                return {
                    "array": self.write([value.dtype, value.shape, value.stype, value.data], where)
                }
        return super().write(value, where)

    def read(self, written: Any) -> Any:
        match written:
            case {"array": [_, _, _, _] as fields}:
                return Array(*self.read(fields))
        return super().read(written)

    def read_array(self, written: Any) -> Array:
        """Read an entry of an `ArrayRecord`, with no copy of its bytes."""
        match written:
            case {"npy": int(position)}:
                return Array.from_tensor(Tensor.in_file(self._take(position)))
        value = self.read(written)  # A stored record may hold a number or a list.
        return value if isinstance(value, Array) else Array(np.array(value))


def _tensor_or_itself(value: Any) -> Any:
    """An `Array`'s tensor, if that says all that there is to say of it."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, Array) and Array.from_tensor(value.tensor) == value:
            return value.tensor
    return value
