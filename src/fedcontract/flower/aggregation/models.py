"""A model as tensors by key, which are read and written a block at a time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.app import Array, ArrayRecord
from fedcontract.flower.blobs import Blob, FileBytes, Spool, blocks_of
from fedcontract.flower.common.typing import NDArray, Parameters
from fedcontract.flower.tensors import Tensor
from fedcontract.types import npy
from fedcontract.types.dtypes import kind_of

# A key is a position in the classic API, and a name in the message API.
Model = Mapping[Any, Tensor]
Shape = tuple[int, ...]

# So many numbers stay in a processor's cache, even in double precision.
BLOCK_ENTRIES = 2**16
# A model of more bytes than this is kept in a temporary file.
MEMORY_BYTES = 2**22
# A process may have only so many files open, and a program may keep every round's model.
_MOST_SPOOLS = 64
_spools = weakref.WeakSet[Spool]()


class Store:
    """Holds new tensors of about `nbytes` in all: in memory, or in a file if they are large."""

    def __init__(self, nbytes: float) -> None:
        self._spool = None
        if nbytes > MEMORY_BYTES and len(_spools) < _MOST_SPOOLS:
            self._spool = Spool()
            _spools.add(self._spool)

    def tensor(self, shape: Shape, dtype: np.dtype[Any], blocks: Iterable[NDArray]) -> Tensor:
        """The tensor whose flattened entries are these blocks, `narrowed` to the dtype."""
        header = npy.header_of(dtype, shape)
        data = (narrowed(block, dtype).view(np.uint8).data for block in blocks)
        pieces = itertools.chain[bytes | memoryview]([header], data)
        file = b"".join(pieces) if self._spool is None else self._spool.add(pieces)
        return Tensor(file, shape, dtype, len(header))

    def keep(self, blob: Blob) -> Blob:
        """The same bytes, moved to the store's file if it has one and they are in memory."""
        return self._spool.add(blocks_of(blob)) if self._spool and isinstance(blob, bytes) else blob


def spans(size: int, step: int = BLOCK_ENTRIES) -> Iterator[tuple[int, int]]:
    """The start and the stop of each block of an array that has so many entries."""
    return ((start, start + step) for start in range(0, size, step))


def blocks(tensor: Tensor) -> Iterator[NDArray]:
    """A tensor's entries, a block at a time."""
    return itertools.starmap(tensor.block, spans(tensor.size))


def nbytes(model: Model) -> int:
    """The size of a model's files."""
    return sum(len(tensor.file) for tensor in model.values())


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Double precision, in which sums neither overflow nor lose small terms."""
    return np.promote_types(dtype, np.float64)


def widened(array: NDArray) -> NDArray:
    """A copy in the array's `wide_dtype`."""
    return array.astype(wide_dtype(array.dtype))


def narrowed(array: Any, dtype: np.dtype[Any]) -> NDArray:
    """Cast an aggregate back to a dtype. Integers and bools are rounded, with ties to even."""
    if (array := np.asarray(array)).dtype == dtype:
        return np.asarray(array)
    if dtype.kind in "iu":
        # In double precision, the largest 64-bit integer rounds up and out of its range.
        array = np.minimum(array, np.floor(np.nextafter(float(np.iinfo(dtype).max) + 1, 0)))
    with np.errstate(over="ignore"):
        return np.asarray(array if kind_of(dtype) in "fc" else np.rint(array)).astype(dtype)


def is_numeric(tensor: Tensor) -> bool:
    """Whether a tensor holds numbers or bools."""
    return kind_of(tensor.dtype) in "biufc"


def is_variance(key: Any) -> bool:
    """Whether a key names BatchNorm's variance, in PyTorch or Keras. A negative one gives NaNs."""
    return isinstance(key, str) and key.endswith(("running_var", "moving_variance"))


def is_blank(model: Model) -> bool:
    """Whether a model holds only zeros, so that nothing is lost if it is replaced."""
    return not any(x.any() for tensor in filter(is_numeric, model.values()) for x in blocks(tensor))


def is_same(first: Model, second: Model) -> bool:
    """Whether two models have the same keys, shapes and numbers."""
    return first.keys() == second.keys() and all(
        tensor.shape == second[key].shape
        and all(map(np.array_equal, blocks(tensor), blocks(second[key])))
        for key, tensor in first.items()
    )


def squared_distance(first: Model, second: Model) -> float:
    """The squared distance between two models of one layout, without counters and masks."""
    total = 0.0
    for key, tensor in first.items():
        if kind_of(tensor.dtype) in "fc":
            for own, other in zip(blocks(tensor), blocks(second[key]), strict=True):
                is_free = np.isfinite(own) & np.isfinite(other)
                with np.errstate(over="ignore", invalid="ignore"):
                    total += float(np.square(abs(widened(own) - other)).sum(where=is_free))
    return total


def fetched(blobs: Sequence[Blob]) -> Sequence[Blob]:
    """The blobs in memory, if one small read gets them all. Otherwise they stay where they are."""
    files = [blob for blob in blobs if isinstance(blob, FileBytes)]
    if len(files) != len(blobs) or len({id(file.source) for file in files}) != 1:
        return blobs
    start = min(file.offset for file in files)
    if (size := max(file.offset + file.size for file in files) - start) > MEMORY_BYTES // 2:
        return blobs
    whole = bytes(FileBytes(files[0].source, start, size))
    return [whole[file.offset - start : file.offset - start + file.size] for file in files]


def model_in(arrays: Mapping[str, Array]) -> Model:
    """The tensors of a record, which is refused if one of its arrays cannot be read."""
    model = {}
    for key, array in arrays.items():
        try:
            model[key] = array.tensor
        except (TypeError, ValueError) as error:
            raise UpdateRefused(f"Array {key!r:.100} cannot be read. {error}") from None
    return model


def record_of(model: Model) -> ArrayRecord:
    """A record that shares the tensors' bytes."""
    return ArrayRecord({key: Array.from_tensor(tensor) for key, tensor in model.items()})


def readable(parameters: Parameters) -> Model:
    """A client's model. It is refused if one of its tensors is no `.npy` file."""
    model = {}
    for position, blob in enumerate(parameters.blobs):
        try:
            model[position] = Tensor.in_file(blob)
        except ValueError as error:
            raise UpdateRefused(f"Array {position} cannot be read. {error}") from None
    return model


def model_of(parameters: Parameters | None) -> Model | None:
    """The model in `parameters`, or None if it has no arrays or is in a custom format."""
    try:
        return (readable(parameters) or None) if isinstance(parameters, Parameters) else None
    except UpdateRefused:
        return None


def shapes_of(parameters: Parameters | None) -> tuple[Shape, ...] | None:
    """The shapes of a model's arrays, or None if `model_of` cannot read them."""
    model = model_of(parameters)
    return None if model is None else tuple(tensor.shape for tensor in model.values())
