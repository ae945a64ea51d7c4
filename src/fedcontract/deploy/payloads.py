"""Values as bytes, in the format that `federation.proto` gives. They travel in chunks."""

from __future__ import annotations

import contextlib
import io
import math
import struct
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Any, Protocol

import attrs
import numpy as np

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.safe_files import using_disk
from fedcontract.types.algebra import SequenceType, TensorType, Type
from fedcontract.types.dtypes import DTYPE_NAMES, STRING, dtype_name, shape_covers, to_dtype
from fedcontract.types.parts import Array, Listed, bytes_of, tensor_types

# Each of these becomes a Python object, many times the size of its bytes.
MOST_ITEMS = 2**22
_HIGHEST_RANK = 32
_LENGTH = struct.Struct("<Q")
_MORE, _END = b"\1", b"\0"
_CODES = {name: pb.DType.Value(f"DTYPE_{name.upper()}") for name in DTYPE_NAMES}
_NAMES = {code: name for name, code in _CODES.items()}
_VIEW_BYTES = 2**18


class Stored(Protocol):
    """A string that lies in a file. Only a slice of it is ever in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


Buffer = bytes | memoryview | Stored


class PayloadError(ValueError):
    """Values do not have the size or the type that they must."""


@attrs.frozen(eq=False)
class Payload:
    """Encoded values, held as views of their arrays so that nothing is copied."""

    buffers: Sequence[Buffer] = ()

    @property
    def size(self) -> int:
        """The number of bytes."""
        return sum(map(len, self.buffers))

    def __add__(self, other: Payload) -> Payload:
        return Payload([*self.buffers, *other.buffers])

    def __bytes__(self) -> bytes:
        return b"".join(self.views())

    def views(self, size: int = _VIEW_BYTES) -> Iterator[memoryview]:
        """The bytes in order. A stored string is read as it is needed, `size` bytes at a time."""
        for buffer in self.buffers:
            if isinstance(buffer, bytes | memoryview):
                yield memoryview(buffer)
            else:
                yield from (
                    memoryview(buffer[at : at + size]) for at in range(0, len(buffer), size)
                )

    def chunks(self, size: int) -> Iterator[bytes]:
        """The bytes in pieces of this size. The last piece may be smaller."""
        held: list[memoryview] = []
        room = size
        for rest in self.views(size):
            while len(rest) >= room:
                yield b"".join([*held, rest[:room]])
                held, rest, room = [], rest[room:], size
            held.append(rest)
            room -= len(rest)
        if room < size:
            yield b"".join(held)


def encode(values: Iterable[Any], types: Iterable[Type], limit: int) -> Payload:
    """The payload of these values, each checked against its type."""
    buffers, size = [], 0
    for value, declared in zip(values, types, strict=True):
        for buffer in _buffers(value, declared):
            buffers.append(buffer)
            size += len(buffer)
            check_size(size, limit)
    return Payload(buffers)


def decode(file: IO[bytes], types: Iterable[Type], unread: Collection[int] = ()) -> list[Any]:
    """The values in a file, which must hold exactly one of each type.

    The tensors at the positions in `unread` have, in place of each string, its `slice` of the file.
    """
    reader = _Reader(file)
    values = [reader.value(declared, at in unread) for at, declared in enumerate(types)]
    if reader.left:
        raise PayloadError(f"The payload has {reader.left:,} bytes more than its values.")
    return values


def spool(chunks: Iterable[bytes], limit: int, in_memory: int) -> IO[bytes]:
    """A nameless file of the chunks, which moves to the disk once it is past `in_memory` bytes."""
    file = tempfile.SpooledTemporaryFile(in_memory)  # noqa: SIM115
    try:
        for chunk in chunks:
            check_size(file.tell() + len(chunk), limit)
            with using_disk():
                file.write(chunk)
                file.flush()  # A full disk must show here, and not to whoever reads the file.
            del chunk  # The next may be long in coming.
    except BaseException:
        with contextlib.suppress(OSError):  # It tries again to write what a full disk has refused.
            file.close()
        raise
    return file


def check_size(size: int, limit: int) -> None:
    """Refuse a payload that is past a limit."""
    if size > limit:
        raise PayloadError(f"The payload has more than {limit:,} bytes, which is its limit.")


def fixed_size(types: Iterable[Type]) -> int | None:
    """The size of every payload of these types, or None if they leave it open."""
    total = 0
    for declared in types:
        if not isinstance(declared, TensorType) or (data := bytes_of(declared)) is None:
            return None
        total += 2 + 8 * len(declared.shape or ()) + data
    return total


def _buffers(value: Any, declared: Type) -> Iterator[Buffer]:
    if isinstance(declared, SequenceType):
        tensors = tensor_types(declared.element)
        for element in value:
            yield _MORE
            for pair in zip(element, tensors, strict=True):
                yield from _buffers(*pair)
        yield _END
        return
    assert isinstance(declared, TensorType)
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    dtype = STRING if array.dtype == object else array.dtype
    _check_type(declared, dtype, array.shape)
    yield struct.pack(f"<BB{array.ndim}Q", _CODES[dtype_name(dtype)], array.ndim, *array.shape)
    if dtype == STRING:
        for item in array.flat:
            yield from (_LENGTH.pack(len(item)), item)
    else:
        yield _as_bytes(np.ascontiguousarray(array, dtype.newbyteorder("<")))


def _as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _check_type(declared: TensorType, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    if dtype != declared.dtype or not shape_covers(declared.shape, shape):
        raise PayloadError(f"Expected type {declared} but got {TensorType(dtype, shape)}.")


class _Reader:
    """Reads values from a file, and allocates no more than the rest of the file could fill."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self._items = 0
        self.left = file.seek(0, io.SEEK_END)
        file.seek(0)

    def value(self, declared: Type, skips_strings: bool) -> Any:
        if isinstance(declared, TensorType):
            return self._tensor(declared, skips_strings)
        assert isinstance(declared, SequenceType)
        tensors, elements = tensor_types(declared.element), []
        while (mark := self._read(1)) == _MORE:
            self._count(max(1, len(tensors)))
            elements.append([self._tensor(tensor) for tensor in tensors])
        if mark != _END:
            raise PayloadError(f"Expected type {declared} but got no sequence.")
        return Listed(elements)

    def _tensor(self, declared: TensorType, skips_strings: bool = False) -> Array:
        code, rank = self._read(2)
        if code not in _NAMES or rank > _HIGHEST_RANK:
            raise PayloadError(f"Expected type {declared} but got dtype {code} and rank {rank}.")
        dtype, shape = to_dtype(_NAMES[code]), struct.unpack(f"<{rank}Q", self._read(8 * rank))
        # Even with no elements, NumPy refuses a shape whose other sizes overflow.
        if math.prod(filter(None, shape)) >= 2**56:
            raise PayloadError(f"Expected type {declared} but got the shape {shape}.")
        _check_type(declared, dtype, shape)
        count = math.prod(shape)
        if dtype == STRING:
            self._count(count)
            string = self._skip if skips_strings else self._read
            items = [string(*_LENGTH.unpack(self._read(8))) for _ in range(count)]
            return np.array(items, object).reshape(shape)
        self._take(count * dtype.itemsize)
        array = np.empty(shape, dtype.newbyteorder("<"))
        self._file.readinto(_as_bytes(array))
        if dtype == np.bool_ and count and array.view(np.uint8).max() > 1:
            raise PayloadError("A bool is neither 0 nor 1.")
        return array.astype(dtype, copy=False)

    def _read(self, size: int) -> bytes:
        self._take(size)
        return bytes(self._file.read(size))

    def _skip(self, size: int) -> slice:
        self._take(size)
        return slice(self._file.tell(), self._file.seek(size, io.SEEK_CUR))

    def _take(self, size: int) -> None:
        if size > self.left:
            raise PayloadError("The payload ends before its values do.")
        self.left -= size

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MOST_ITEMS:
            raise PayloadError(
                f"The payload has more than {MOST_ITEMS:,} strings and tensors of sequences."
            )
