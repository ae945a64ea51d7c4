"""Values as executors hold them.

A struct is a plain tuple. What is not a struct is a *part*: a NumPy array, or `Elements` for a
sequence. A placement belongs to each part, so a struct at the clients is a tuple of `PerClient`
parts, and a part at the server, or the same at all clients, is just itself.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
import numpy.typing as npt

from fedcontract.types import containers
from fedcontract.types.algebra import FederatedType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING

Array = npt.NDArray[Any]

_ALIGNMENT = 64
BULKY_BYTES = 2**18


class Elements(abc.ABC):
    """A sequence that can be read any number of times."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Sequence[Array]]:
        """The parts of each element in turn."""

    def seeded(self, seed: Array, name: str) -> Elements:
        """This sequence, with any randomness of its own drawn from a call's seed and its name."""
        return self

    def shuffles(self) -> set[object]:
        """What decides the order of a pass from the passes before it, also for other sequences."""
        return set()

    @staticmethod
    def read_together(sequences: Sequence[Elements]) -> Sequence[Elements]:
        """Stand-ins that are faster for one whole pass over each of these. One is of this class."""
        return sequences

    def check(self) -> None:  # noqa: B027
        """Raise a `TypeError` now, if only reading would show that the elements do not fit."""


@attrs.frozen(eq=False)
class Listed(Elements):
    """A sequence whose elements are all in memory."""

    elements: Sequence[Sequence[Array]]

    def __iter__(self) -> Iterator[Sequence[Array]]:
        return iter(self.elements)


@attrs.frozen(eq=False)
class Records(Elements):
    """A sequence of `count` single rows, held as one array for each part."""

    columns: Sequence[Array]
    count: int

    def __iter__(self) -> Iterator[Sequence[Array]]:
        return ([column[row, ...] for column in self.columns] for row in range(self.count))


@attrs.frozen(eq=False, repr=False)
class Examples:
    """The `count` rows of containers of arrays, as the user sees them. `rows_of` makes one."""

    _is_opaque: ClassVar[bool] = True
    arrays: Any
    count: int

    def shaped_for(self, element: Type) -> Examples:
        """These rows, fitted to a computation's element type. Only subclasses change them."""
        return self

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> Any:
        return containers.map_structure(lambda column: column[row], self.arrays)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.count))

    def __repr__(self) -> str:
        return f"<{self.count} examples>"


@attrs.frozen(eq=False)
class Rows(Elements):
    """Batches of rows. For each `(start, stop)` of `bounds`, a batch has those rows of each column.

    With an `order`, it has the rows `order[start:stop]`. `batch_size` is the size that was asked
    for, if any was, though no batch may be so large.
    """

    columns: Sequence[Array]
    order: Array | None
    bounds: Array
    batch_size: int = 0

    @property
    def examples(self) -> int:
        """How many rows the batches have in all."""
        starts, stops = self.bounds.T.tolist()  # For a few batches, NumPy takes longer to start.
        return int(sum(stops) - sum(starts))

    def __iter__(self) -> Iterator[Sequence[Array]]:
        for start, stop in self.bounds:
            rows = np.arange(start, stop) if self.order is None else self.order[start:stop]
            yield [column[rows] for column in self.columns]


@attrs.frozen(eq=False, repr=False)
class Batches:
    """A sequence held in arrays, as the user sees it. `simulation.batches` makes one."""

    _is_opaque: ClassVar[bool] = True
    element_type: Type
    rows: Rows

    @property
    def element_spec(self) -> Type:
        """The type of a batch, under the name that `tf.data` uses."""
        return self.element_type

    def shaped_for(self, element: Type) -> Batches:
        """These batches, fitted to a computation's element type. Only subclasses change them."""
        return self

    def __len__(self) -> int:
        return len(self.rows.bounds)

    def __iter__(self) -> Iterator[Any]:
        return (in_containers(self.element_type, batch) for batch in self.rows)

    def __repr__(self) -> str:
        return f"<{len(self)} batches of {self.element_type}>"


class PerClient:
    """A handle to one part at each client. A subclass may leave the parts where they are."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    def fetch(self) -> Sequence[Any]:
        """The parts, in the order of the clients."""
        return self._parts


def part_types(whole: Type) -> list[Type]:
    """The types of a value's parts, without their placements."""
    if isinstance(whole, StructType | FederatedType):
        return [part for child in whole.children() for part in part_types(child)]
    return [whole]


def parts_by_path(
    whole: Type, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Type]]:
    """Like `part_types`, each after the names or positions of the fields that lead to it."""
    if isinstance(whole, FederatedType):
        yield from parts_by_path(whole.member, path)
    elif isinstance(whole, StructType):
        for index, (name, member) in enumerate(whole.items()):
            yield from parts_by_path(member, (*path, name or str(index)))
    else:
        yield path, whole


def tensor_types(whole: Type) -> list[TensorType]:
    """The types of those of a value's parts that are tensors."""
    return [part for part in part_types(whole) if isinstance(part, TensorType)]


def parts_of(value: Any) -> list[Any]:
    """The parts of a value, in order."""
    if isinstance(value, tuple):
        return [part for member in value for part in parts_of(member)]
    return [value]


def assemble(whole: Type, parts: Iterable[Any]) -> Any:
    """The value of the given type that has these parts: the inverse of `parts_of`."""
    remaining = iter(parts)
    if isinstance(whole, FederatedType):
        return assemble(whole.member, remaining)
    if isinstance(whole, StructType):
        return tuple(assemble(member, remaining) for member in whole)
    return next(remaining)


def in_containers(whole: Type, parts: Iterable[Any]) -> Any:
    """Like `assemble`, with each struct in its Python container."""
    remaining = iter(parts)
    if isinstance(whole, StructType):
        members = [in_containers(member, remaining) for member in whole]
        return containers.build(whole.python_container, whole.field_names, members)
    return next(remaining)


def is_static(tensor: TensorType) -> bool:
    """Whether the rank and all dimensions are known."""
    return tensor.shape is not None and None not in tensor.shape


def bytes_of(part: Type) -> int | None:
    """The bytes of a tensor's data, or None if the type does not fix them."""
    if not isinstance(part, TensorType) or part.dtype == STRING or part.shape is None:
        return None
    sizes = [size for size in part.shape if size is not None]
    return part.dtype.itemsize * math.prod(sizes) if len(sizes) == len(part.shape) else None


def filled(tensor: TensorType, value: Any) -> Array:
    """A read-only array of a static type that holds one value throughout, and takes no memory."""
    shape: Any = tensor.shape
    return np.broadcast_to(np.asarray(value, tensor.dtype), shape)


def is_bulky(value: Any) -> bool:
    """Whether a value is an array of so many numbers that it pays to avoid a copy of it."""
    return type(value) is np.ndarray and value.nbytes >= BULKY_BYTES and value.dtype != object


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An unset array of numbers, at an address where TensorFlow and XLA can use it in place."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    """A copy of an array of numbers, aligned as by `aligned_empty`."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def varying_parts(whole: Type) -> list[bool]:
    """For each part of a value, whether it may differ from client to client."""
    if isinstance(whole, StructType):
        return [varies for member in whole for varies in varying_parts(member)]
    return [isinstance(whole, FederatedType) and not whole.all_equal] * len(part_types(whole))


def member_at_position(value: Any, position: int) -> Any:
    """One client's member of a value at the clients."""
    if isinstance(value, tuple):
        return tuple(member_at_position(field, position) for field in value)
    return value.fetch()[position] if isinstance(value, PerClient) else value


def at_clients(whole: Type, members: Iterable[Any]) -> Any:
    """The value at the clients that has these members: the inverse of `member_at_position`."""
    rows = [parts_of(member) for member in members]
    columns = range(len(part_types(whole)))
    return assemble(whole, (PerClient([row[column] for row in rows]) for column in columns))


def stacked(sequence: Elements, tensors: Sequence[TensorType]) -> list[Array]:
    """Stack a sequence into one array for each part, with a row for each element."""
    elements, arrays = list(sequence), []
    for position, tensor in enumerate(tensors):
        shape: Any = (len(elements), *(tensor.shape or ())[1:])
        arrays.append(np.empty(shape, object if tensor.dtype == STRING else tensor.dtype))
        for row, element in enumerate(elements):
            arrays[-1][row, ...] = element[position]
    return arrays
