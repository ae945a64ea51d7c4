"""What a worker process and its caller write to each other."""

from __future__ import annotations

import enum
import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

from fedcontract.executors.workers.pickling import Pickler

READY = b"fedcontract worker ready\n"

# A pickle and the large arrays that go beside it, or one piece of text.
Frames = Sequence[bytes | memoryview]

_LARGE_ARRAY_BYTES = 2**20
_HEADER, _SIZE = struct.Struct("<BI"), struct.Struct("<Q")


class Kind(enum.IntEnum):
    """What a message is for."""

    CALL, RETURN, RAISE, STDOUT, STDERR = range(5)


class Packer(Pickler):
    """Pickles one value. Large arrays are not copied into the pickle, and arrive read-only."""

    def __init__(self) -> None:
        self._file = _Pieces()
        arrays = self._arrays = list[memoryview]()

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _LARGE_ARRAY_BYTES:
                arrays.append(view.toreadonly())
            return view.nbytes < _LARGE_ARRAY_BYTES

        super().__init__(self._file, 5, is_small)

    def pack(self, value: Any) -> Frames:
        """The frames that `unpack` turns into a copy of the value."""
        self.dump(value)
        return [b"".join(self._file), *self._arrays]


class _Pieces(list[bytes]):
    write = list.append


def unpack(frames: Frames) -> Any:
    """The value that was packed."""
    return pickle.loads(frames[0], buffers=frames[1:])


def send(pipe: IO[bytes], kind: Kind, frames: Frames) -> None:
    """Write one message."""
    pipe.write(_HEADER.pack(kind, len(frames)))
    for frame in frames:
        pipe.write(_SIZE.pack(len(frame)))
        pipe.write(frame)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Iterator[tuple[Kind, list[bytes]]]:
    """The whole messages in a pipe, until its other end is closed."""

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
