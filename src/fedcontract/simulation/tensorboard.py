"""The records of a TensorBoard event file, written without TensorFlow.

Each record is an `Event` in protobuf's encoding, framed by its length and two checksums.
"""

from __future__ import annotations

import functools
import struct
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

# A field's key is its number, shifted past three bits that say how its value is encoded.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = b"\x09", b"\x10", b"\x1a", b"\x2a"  # Of an Event.
_VALUE = b"\x0a"  # Of a Summary.
_TAG, _SIMPLE_VALUE = b"\x0a", b"\x15"  # Of a Summary.Value.


def header() -> bytes:
    """The record that a file starts with."""
    return _record(_FILE_VERSION + _sized(b"brain.Event:2"))


def scalars(step: int, metrics: Mapping[str, Any]) -> bytes:
    """A record of the metrics that are single numbers."""
    with np.errstate(over="ignore"):  # What float32 cannot hold is shown as infinite.
        values = [
            _TAG + _sized(name.encode()) + _SIMPLE_VALUE + struct.pack("<f", np.float32(value))
            for name, value in metrics.items()
            if isinstance(value, int | float)
        ]
    summary = b"".join(_VALUE + _sized(value) for value in values)
    return _record(_STEP + _varint(step) + _SUMMARY + _sized(summary))


def _record(fields: bytes) -> bytes:
    event = _WALL_TIME + struct.pack("<d", time.time()) + fields
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _sized(data: bytes) -> bytes:
    return _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the TFRecord format asks. `zlib` has another polynomial."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _remainder((crc ^ byte) & 0xFF) ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ (0x82F63B78 if byte & 1 else 0)
    return byte
