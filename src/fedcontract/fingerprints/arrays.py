"""An array's content hash, and sealed arrays, which cannot change and so are hashed only once.

Being read-only is not enough for that: the owner of an array can make it writable again, and a
read-only view changes with its base. A sealed array is a read-only view of a copy that nothing
else holds. So it may be shared freely. Only code that ignores NumPy's flag can write to it, as
`torch.from_numpy` does, and `check_unchanged` finds that out.
"""

from __future__ import annotations

import hashlib
import weakref
import zlib
from typing import Any

import numpy as np

from fedcontract.types.parts import Array, aligned_copy
from fedcontract.types.source import explain

# A smaller array is not worth a file or a message of its own.
_SMALL_BYTES = 4096
_ROW_WORDS = 1024
# By the id of each sealed array, its hash under each header: `a.shape = ...` works on any array.
_sealed: dict[int, dict[bytes, str]] = {}
_checksums: dict[int, int] = {}
_lent = weakref.WeakValueDictionary[int, Array]()
_by_hash = weakref.WeakValueDictionary[str, Array]()


def content_hash(array: Array | np.generic) -> str:
    """The SHA-256 of a text such as `float32[2,3]`, and then the elements' little-endian bytes.

    Each string comes after its length. Only a sealed array's hash is remembered.

    >>> content_hash(np.zeros((2, 3), np.float32))[:16]
    '3f828b50ede075bb'
    """
    name = "str" if array.dtype == object else array.dtype.name
    header = f"{name}[{','.join(map(str, array.shape))}]".encode()
    known = _sealed.get(id(array), {})
    if header not in known:
        digest = hashlib.sha256(header)
        for piece in _pieces(np.asarray(array)):
            digest.update(piece)
        known[header] = digest.hexdigest()
    return known[header]


def seal(array: Array) -> Array:
    """An equal array that can never change: this one if it is sealed, and otherwise a copy."""
    if is_sealed(array):
        return array
    if array.dtype == object:  # NumPy lends no buffer of objects.
        own = array.copy()
        own.flags.writeable = False
        view = own.view()
    else:
        own = aligned_copy(array).reshape(-1).view(np.uint8)
        view = np.frombuffer(own.data.toreadonly(), array.dtype).reshape(array.shape)
        _checksums[id(view)] = _checksum(view)
        weakref.finalize(view, _checksums.pop, id(view)).atexit = False
    return declared_sealed(view)


def declared_sealed(view: Array) -> Array:
    """Count a read-only view as sealed. The caller knows that nothing can write to its memory."""
    _sealed[id(view)] = {}
    weakref.finalize(view, _sealed.pop, id(view)).atexit = False
    return view


def lent(array: Array) -> Array:
    """A read-only view of memory that its owner never changes, such as a framework's tensor.

    A computation holds it without a copy. Unlike a sealed array, it is copied for a result.
    """
    view = array.view()
    view.flags.writeable = False
    _lent[id(view)] = view
    return view


def snapshot(array: Array) -> Array:
    """An array that keeps the present value: a copy, unless this one is sealed or lent."""
    return array if is_sealed(array) or id(array) in _lent else array.copy()


def sealed_if_large(value: Any) -> Any:
    """A value that is sealed if it is an array of more than 4 KiB of numbers.

    Equal arrays give one result, so the processes that are built from a model share its weights.
    """
    if is_sealed(value) or not _is_large(value):
        return value
    name = content_hash(sealed := seal(value))
    if (known := sealed_with(name)) is None:
        known = _by_hash[name] = sealed
    return known


def sealed_with(name: str) -> Array | None:
    """The result of `sealed_if_large` that has this hash, if it is still in memory."""
    known = _by_hash.get(name)
    return None if known is None or content_hash(known) != name or _is_changed(known) else known


def check_unchanged(value: Any) -> None:
    """Refuse a sealed array that has been written to, since all that shares it is now wrong."""
    if _is_changed(value):
        problem = (
            f"A read-only frozen array, {value.dtype}{list(value.shape)}, has been changed in "
            "place, as through torch.from_numpy. Its model and all states share it."
        )
        way_out = "Build the process again, and work on a copy, such as torch.tensor(array)."
        raise ValueError(explain(problem, way_out))


def is_sealed(array: object) -> bool:
    """Whether this very array has been sealed."""
    return id(array) in _sealed


def is_shared(value: Any) -> bool:
    """Whether a value is a large sealed array, which states, workers and checkpoints hold once."""
    return is_sealed(value) and _is_large(value)


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > _SMALL_BYTES and value.dtype != object


def _is_changed(value: Any) -> bool:
    return id(value) in _checksums and _checksum(value) != _checksums[id(value)]


def _checksum(array: Array) -> int:
    """A CRC of column sums. Unlike a hash, it takes no longer than reading the memory."""
    data = array.reshape(-1).view(np.uint8)
    end = data.size - data.size % (8 * _ROW_WORDS)
    sums = data[:end].view(np.uint64).reshape(-1, _ROW_WORDS).sum(axis=0)
    return zlib.crc32(data[end:].data, zlib.crc32(sums.data))


def _pieces(array: Array) -> list[Any]:
    if array.dtype == object:
        return [piece for item in array.flat for piece in (len(item).to_bytes(8, "little"), item)]
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return [np.ascontiguousarray(array).reshape(-1).view(np.uint8)]
