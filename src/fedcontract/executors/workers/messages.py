"""The messages between a worker process and its caller. Each holds a packed value or text."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterator
from typing import IO

from fedcontract.executors.pickling import Frames

READY = b"fedcontract worker ready\n"

_HEADER, _SIZE = struct.Struct("<BI"), struct.Struct("<Q")


class Kind(enum.IntEnum):
    """What a message is for."""

    CALL, RETURN, RAISE, STDOUT, STDERR = range(5)


def send(pipe: IO[bytes], kind: Kind, frames: Frames) -> None:
    """Write one message."""
    pipe.write(_HEADER.pack(kind, len(frames)))
    for frame in frames:
        pipe.write(_SIZE.pack(len(frame)))
        pipe.write(frame)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Iterator[tuple[Kind, list[bytes]]]:
    """Read complete messages from a pipe until its other end is closed."""

    def read(size: int) -> bytes:
        if len(data := pipe.read(size)) < size:
            raise EOFError
        return data

    try:
        while True:
            kind, count = _HEADER.unpack(read(_HEADER.size))
            yield Kind(kind), [read(*_SIZE.unpack(read(_SIZE.size))) for _ in range(count)]
    except EOFError:
        return
