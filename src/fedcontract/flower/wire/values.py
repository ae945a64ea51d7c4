"""Configs, metrics and state as JSON, with their bytes and arrays attached beside it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.flower.app import Array
from fedcontract.flower.common.parameter import bytes_to_ndarray, ndarray_to_bytes

_ALLOWED = "a bool, int, float, str, bytes or array, or a list of them"


class Attachments:
    """Byte strings that a message's JSON refers to by position. Writing a value may add some."""

    def __init__(self, items: Sequence[bytes] = ()) -> None:
        self.items = list(items)
        self._unread = set(range(len(self.items)))

    def write_table(self, table: Any, where: str) -> dict[str, Any]:
        """A dict of values as JSON. A `TypeError` names any entry that cannot be written."""
        if not isinstance(table, Mapping):
            raise TypeError(f"Expected a dict as {where} but got {type(table).__name__}.")
        for key in table:
            if not isinstance(key, str):
                kind = type(key).__name__
                raise TypeError(f"Expected a str as a key of {where} but got {kind} {key!r:.50}.")
        return {key: self.write(value, f"{where}[{key!r}]") for key, value in table.items()}

    def write(self, value: Any, where: str) -> Any:
        """One value as JSON. A NumPy scalar becomes Python's own, and a tuple a list."""
        match value.item() if isinstance(value, np.generic) else value:
            case float(number) if not math.isfinite(number):
                return {"float": str(number)}
            case (bool() | int() | float() | str()) as scalar:
                return scalar
            case bytes(data):
                return {"bytes": self._attach(data)}
            case np.ndarray() as array if not array.dtype.hasobject:
                return {"npy": self._attach(ndarray_to_bytes(array))}
            case Array() as array:
                return self.write(array.numpy(), where)
            case (list() | tuple()) as items:
                return [self.write(item, f"{where}[{at}]") for at, item in enumerate(items)]
        raise TypeError(f"Expected {_ALLOWED} at {where} but got {type(value).__name__}.")

    def read_table(self, table: Any) -> dict[str, Any]:
        """Read a dict that `write_table` wrote."""
        if not isinstance(table, dict):
            raise ValueError(f"Expected a JSON object but got {table!r:.50}.")
        return {key: self.read(value) for key, value in table.items()}

    def read(self, written: Any) -> Any:
        """Read a value that `write` wrote. Anything else is a `ValueError`."""
        match written:
            case bool() | int() | float() | str():
                return written
            case list():
                return [self.read(item) for item in written]
            case {"float": "nan" | "inf" | "-inf" as name}:
                return float(name)
            case {"bytes": int(position)}:
                return self._take(position)
            case {"npy": int(position)}:
                return bytes_to_ndarray(self._take(position))
        raise ValueError(f"Expected {_ALLOWED} but got {written!r:.50}.")

    def _attach(self, data: bytes) -> int:
        self.items.append(data)
        return len(self.items) - 1

    def _take(self, position: int) -> bytes:
        # If one could be named many times, a small message would fill the memory with its copies.
        if position not in self._unread:
            raise ValueError(f"Attachment {position} is missing, or is used twice.")
        self._unread.remove(position)
        return self.items[position]
